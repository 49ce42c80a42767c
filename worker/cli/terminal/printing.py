"""Prints a reply as it changes."""

import sys
from typing import assert_never

from rich.console import Console

from worker._util.terminal_text import as_json, printable
from worker.cli.terminal.markdown import MarkdownStream
from worker.protocol import events as ev
from worker.protocol import items

_MAX_STEP_CHARS = 200
_ENDINGS = {
    "length": "[Cut off at the token limit, which --max-tokens sets.]",
    "cancelled": "[Stopped.]",
}

aside = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str, style: str = "dim", end: str = "\n") -> None:
    """Print something that is not the answer."""
    aside.print(printable(text), style=style, end=end)


class _PlainStream:
    """One run of an answer, exactly as the model wrote it, for a pipe or a file."""

    def __init__(self) -> None:
        self._line_is_open = False

    def write(self, text: str) -> None:
        print(text, end="", flush=True)
        self._line_is_open = not text.endswith("\n")

    def close(self) -> None:
        if self._line_is_open:
            print(flush=True)


class ReplyPrinter:
    """Prints one reply: the answer to stdout, and its reasoning and tool steps to stderr.

    Call `close` when it has ended or is left, and before anything else is printed.
    """

    def __init__(self) -> None:
        self._answer: MarkdownStream | _PlainStream | None = None
        self._thought = ""
        """The last piece of the reasoning that is being printed."""
        self._progress = ""

    def show(self, change: items.Change) -> None:
        match change:
            case items.Delta(item=items.TextItem()):
                self._end_thought()
                self._answer = self._answer or _new_stream()
                self._answer.write(printable(change.text))
            case items.Delta():
                self._think(change.text)
            case items.ItemDone(item=items.CallItem(call=call)):
                self._note(f"[tool] {call.name} {as_json(call.arguments)}")
            case items.ItemDone(item=items.ResultItem(content=content)):
                self._note(f"[result] {content}")
            case items.Retracted():
                self._end_thought()
                # The blank line that parts two passes is no text to take back.
                if any(isinstance(item, items.TextItem) and item.text.strip() for item in change.items):
                    self._note("[The answer starts again.]")
            case items.Ended(final=final):
                self.close()
                reason = final.finish_reason if isinstance(final, ev.GeneratedTextResponse) else ""
                if reason in _ENDINGS and sys.stderr.isatty():
                    say(_ENDINGS[reason])
            case items.ItemStarted() | items.ItemDone():
                pass
            case _:
                assert_never(change)

    def show_work(self, event: ev.Event) -> None:
        """Print what a tool or a hook tells the user, which is no item of the reply."""
        if isinstance(event, ev.ProgressResponse) and event.text not in ("", self._progress):
            self._progress = event.text
            self._note(f"[progress] {event.text}")
        elif isinstance(event, ev.DataResponse):
            self._note(f"[{event.name}] {as_json(event.value)}")

    def close(self) -> None:
        self._end_thought()
        answer, self._answer = self._answer, None
        if answer is not None:
            answer.close()

    def _think(self, text: str) -> None:
        if isinstance(self._answer, MarkdownStream):  # It would draw over the thought.
            self.close()
        shown = text if self._thought else text.lstrip()
        say(shown, "dim italic", end="")
        self._thought = shown or self._thought

    def _end_thought(self) -> None:
        """A blank line parts a thought from what follows."""
        if self._thought:
            say("" if self._thought.endswith("\n") else "\n")
        self._thought = ""

    def _note(self, text: str) -> None:
        self.close()
        line = " ".join(text.split())
        say(line if len(line) <= _MAX_STEP_CHARS else f"{line[:_MAX_STEP_CHARS]}…")


def _new_stream() -> MarkdownStream | _PlainStream:
    console = Console()
    return MarkdownStream(console) if sys.stdout.isatty() and console.is_interactive else _PlainStream()
