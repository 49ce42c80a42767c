"""`chat-worker chat` on a pseudo-terminal, with an emulator that shows what a user would see."""

import asyncio
import os
import pty
import sys
import termios
from contextlib import asynccontextmanager, suppress

import pyte

from harness.processes import ROOT, START_DEADLINE, as_flags, clean_environment
from harness.waiting import soon, until

ROWS, COLUMNS = 24, 80
LEFT, UP, ENTER, CTRL_C, CTRL_D = "\x1b[D", "\x1b[A", "\r", "\x03", "\x04"


def pasted(text):
    """A paste, as a terminal marks it."""
    return f"\x1b[200~{text}\x1b[201~"


class Terminal:
    def __init__(self, descriptor):
        self.process = None
        self.raw = bytearray()
        self._descriptor = descriptor
        self._screen = pyte.HistoryScreen(COLUMNS, ROWS, history=1000)
        self._stream = pyte.ByteStream(self._screen)

    def read(self):
        with suppress(OSError):
            data = os.read(self._descriptor, 2**16)
            self.raw += data
            self._stream.feed(data)

    def type(self, *keys):
        os.write(self._descriptor, "".join(keys).encode())

    @property
    def lines(self):
        """All that is on the screen or has scrolled off it."""
        above = ["".join(row[column].data for column in range(COLUMNS)) for row in self._screen.history.top]
        return "\n".join(line.rstrip() for line in [*above, *self._screen.display]).rstrip().splitlines()

    def is_bold(self, word):
        [(row, line)] = [(row, line) for row, line in enumerate(self._screen.display) if word in line]
        return self._screen.buffer[row][line.index(word)].bold

    async def shows(self, text):
        await until(lambda: text in "\n".join(self.lines), deadline=START_DEADLINE)

    async def prompts(self, prompt=">"):
        await until(lambda: self.lines[-1:] == [prompt], deadline=START_DEADLINE)

    async def enter(self, line, prompt=">"):
        """Type a line at a prompt, and see it taken."""
        await self.prompts(prompt)
        self.type(line)
        await until(lambda: self.lines[-1] != prompt or not line)
        self.type(ENTER)

    async def leave(self):
        await self.prompts()
        self.type(CTRL_D)
        assert await soon(self.process.wait()) == 0
        assert b"Traceback" not in self.raw


@asynccontextmanager
async def chat_on_a_terminal(*arguments, cwd, **settings):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (ROWS, COLUMNS))
    terminal, loop = Terminal(ours), asyncio.get_running_loop()
    loop.add_reader(ours, terminal.read)
    screen = {"TERM": "xterm-256color", "LINES": str(ROWS), "COLUMNS": str(COLUMNS)}
    # A request for the cursor's place has a timeout, which a busy machine could miss.
    screen["PROMPT_TOOLKIT_NO_CPR"] = "1"
    terminal.process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "worker", "chat", *arguments, *as_flags(settings)),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=clean_environment({"PYTHONPATH": str(ROOT), **screen}),
        cwd=cwd,
    )
    try:
        yield terminal
    finally:
        print("\n".join(terminal.lines))
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)
        with suppress(ProcessLookupError):
            terminal.process.kill()
        await terminal.process.wait()
