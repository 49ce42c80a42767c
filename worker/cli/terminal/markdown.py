"""Draws a growing text as Markdown, with rich."""

import asyncio
from time import monotonic
from typing import ClassVar

from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import SegmentLines
from rich.syntax import Syntax
from rich.table import Table

from worker.cli.terminal.syntax import parse, split_finished

MIN_FRAME_SECONDS = 0.06
_REST_PER_WORK = 5
"""A frame is followed by a rest this many times as long as it took, since the model may share our cores."""


class _CodeBlock(markdown.CodeBlock):
    """Code in the terminal's own colours, and without a margin, so that it can be copied as it stands."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(markdown.TableElement):
    """A table that wraps a word that is too long for its column, where rich would cut it short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    """Markdown in which a link shows where it leads."""

    elements: ClassVar = {
        **markdown.Markdown.elements,
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = parse(text)


class MarkdownStream:
    """One run of an answer. Call `write` with each piece, and then `close`, all from the event loop.

    A terminal can redraw only what is still on its screen. So finished blocks are printed for good, and the
    open block is redrawn below them, as much of its end as fits.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._open = ""
        self._has_printed = False
        self._rest = 0.0
        self._next_frame: asyncio.TimerHandle | None = None
        self._live.start()

    def write(self, text: str) -> None:
        self._open += text
        if self._next_frame is None:
            self._next_frame = asyncio.get_running_loop().call_later(self._rest, self._draw)

    def close(self) -> None:
        if self._next_frame is not None:
            self._next_frame.cancel()
        self._live.update("")
        self._live.stop()
        self._print(self._open)

    def _draw(self) -> None:
        started, self._next_frame = monotonic(), None
        finished, self._open = split_finished(self._open)
        self._print(finished)
        tail = self._render(self._open)
        del tail.lines[: 1 - max(self._console.height, 2)]
        self._live.update(tail, refresh=True)
        self._rest = max(MIN_FRAME_SECONDS, _REST_PER_WORK * (monotonic() - started))

    def _print(self, text: str) -> None:
        if text.strip():
            self._console.print(self._render(text))
            self._has_printed = True

    def _render(self, text: str) -> SegmentLines:
        """The text's lines, after a blank one if another block stands above them."""
        lines = self._console.render_lines(_Markdown(text), pad=False)
        while lines and not any(segment.text.strip() for segment in lines[0]):
            del lines[0]
        return SegmentLines([[], *lines] if self._has_printed else lines, new_lines=True)
