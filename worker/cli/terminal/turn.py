"""Follows one reply on the terminal: prints it, asks what it needs to know, and stops it at Ctrl-C."""

import asyncio
import signal
import sys
from contextlib import ExitStack, closing, suppress

from worker.cli.terminal.decisions import decide
from worker.cli.terminal.editor import Editor, Interrupted
from worker.cli.terminal.printing import ReplyPrinter, aside
from worker.client import Client, Reply
from worker.errors import ChatWorkerError
from worker.launch.process import on_signals
from worker.protocol import events as ev
from worker.protocol.state import ReplyState

_POLL_INTERVAL = 0.5


class Turn:
    """One reply. Without an `editor` there is nobody to ask, so the reply must not pause."""

    def __init__(self, client: Client, reply: Reply, editor: Editor | None) -> None:
        self._client, self._reply, self._editor = client, reply, editor
        self._state = ReplyState(reply.id)
        self._decided: set[str | None] = set()
        """The cursors of the requests that were put to the user. The log shows a decision only later."""
        self._stopping: asyncio.Task[None] | None = None

    async def run(self, *, stoppable: bool) -> None:
        """Print the reply to its end. With `stoppable`, Ctrl-C ends only the reply, and not the program."""
        try:
            with ExitStack() as stack:
                if stoppable and self._editor is not None:
                    stack.enter_context(on_signals(self._stop, signal.SIGINT))
                    stack.enter_context(self._editor.holding_keys(self._stop))
                await self._print()
        except (asyncio.CancelledError, BrokenPipeError):
            self._stop()
            raise
        finally:
            if self._stopping is not None:
                await self._stopping

    def _stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._client.cancel(self._reply.id))

    async def _print(self) -> None:
        waiting = asyncio.create_task(self._show_waiting())
        try:
            with closing(ReplyPrinter()) as printer:
                async for event in self._reply:
                    await _finish(waiting)
                    printer.show_work(event)
                    for change in self._state.apply(event):
                        printer.show(change)
                    if isinstance(event, ev.PausedResponse):
                        printer.close()
                        await self._decide_pending()
        finally:
            await _finish(waiting)

    async def _decide_pending(self) -> None:
        for request in [asked.request for asked in self._state.pending]:
            if self._editor is None or self._stopping is not None or request.cursor in self._decided:
                continue
            self._decided.add(request.cursor)
            try:
                await decide(self._client, self._editor, request)
            except Interrupted:
                self._stop()

    async def _show_waiting(self) -> None:
        """Say why nothing has come yet, until this is cancelled."""
        if not sys.stderr.isatty():
            return
        await asyncio.sleep(_POLL_INTERVAL)
        with aside.status("", spinner_style="dim") as status, suppress(ChatWorkerError):
            while True:
                status.update(f"[dim]{_waiting_words(await self._reply.position())}")
                await asyncio.sleep(_POLL_INTERVAL)


async def _finish(task: asyncio.Task[None]) -> None:
    if task.cancel():
        await asyncio.wait([task])


def _waiting_words(ahead: int | None) -> str:
    if ahead is None:
        return "Reading your message"
    return f"Waiting for a worker, with {ahead} ahead" if ahead else "Waiting for a worker"
