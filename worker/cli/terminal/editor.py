"""Reads what the user types, with prompt_toolkit."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output


class Interrupted(Exception):
    """The user pressed Ctrl-C at a prompt. A `KeyboardInterrupt` would end the event loop."""


class Editor:
    """The keyboard of a terminal. Prompts go to stderr, so stdout can be a pipe. History stays in memory."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._input, self._output = create_input(), create_output(sys.stderr)
        self._messages: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_message_keys(),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            enable_suspend=True,
            interrupt_exception=Interrupted,
            input=self._input,
            output=self._output,
        )

    async def read_message(self) -> str | None:
        """The next message, or `None` when the user leaves. Ctrl-C drops a draft, or else leaves."""
        while True:
            try:
                return await self._messages.prompt_async()
            except EOFError:
                return None
            except Interrupted:
                if not self._messages.default_buffer.text:
                    return None

    async def ask(self, prompt: str) -> str:
        """One line. Raises `Interrupted` at Ctrl-C, and `EOFError` at Ctrl-D.

        Keys that were pressed before the prompt appeared are kept for the next message, so that they cannot
        approve a call that the user has not seen.
        """
        typed_ahead = get_typeahead(self._input)
        session: PromptSession[str] = PromptSession(
            interrupt_exception=Interrupted, input=self._input, output=self._output
        )
        try:
            return await session.prompt_async(prompt)
        finally:
            store_typeahead(self._input, typed_ahead)

    @contextmanager
    def holding_keys(self, on_interrupt: Callable[[], object]) -> Iterator[None]:
        """During an answer, keep what is typed off the screen until the next message. Ctrl-C is passed on."""

        def read() -> None:
            for press in self._input.read_keys():
                if press.key == Keys.ControlC:
                    on_interrupt()
                else:
                    store_typeahead(self._input, [press])

        with self._input.raw_mode(), self._input.attach(read):
            yield


def _message_keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # A terminal that does not mark its pastes sends the next line together with this Enter.
        waiting = event.key_processor.input_queue
        is_pasted = any(not isinstance(press.key, Keys) for press in waiting)
        if is_pasted and not event.current_buffer.text.startswith("/"):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys
