"""Holds a reply to a JSON schema or a regular expression. llguidance does the work, in grammar_server.py."""

import asyncio
import pickle
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait

from loguru import logger
from pydantic_core import to_json
from transformers import PreTrainedTokenizerBase

from worker.engine.sampling import grammar_server
from worker.engine.sampling.grammar_server import HEADER, TOKEN, Answer, Setup, Task
from worker.errors import BackendOverloaded, FatalError, InvalidRequest, UnsupportedOption
from worker.protocol import Grammar

MAX_GRAMMAR_BYTES = 256 * 2**20
PARSER_LIMITS = {"verbose_errors": False}
_READ_BYTES = 2**16


class Matcher:
    """One reply's place in its grammar, which a process of its own keeps. Closing the matcher ends that.

    A matcher starts on the event loop, and then belongs to the engine's thread.
    """

    def __init__(self, connection: socket.socket, limits: str) -> None:
        self.allowed: bytes | None = None
        self._connection = connection
        self._limits = limits
        self._received = b""
        self._asked_at = 0.0

    async def start(self, task: Task) -> None:
        """Compiles the grammar, and reads the reply so far."""
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):  # Reading will show why.
            await loop.sock_sendall(self._connection, pickle.dumps(task))
        while self.allowed is None:
            data = b""
            with suppress(ConnectionError):
                data = await loop.sock_recv(self._connection, _READ_BYTES)
            self._feed(data)

    def advance(self, token_id: int) -> None:
        self.allowed, self._asked_at = None, time.monotonic()
        with suppress(ConnectionError):  # Reading will show why.
            self._connection.send(TOKEN.pack(token_id))

    def receive(self, patience: float) -> None:
        while self.allowed is None and wait([self._connection], self._asked_at + patience - time.monotonic()):
            data = b""
            with suppress(ConnectionError):
                data = self._connection.recv(_READ_BYTES)
            self._feed(data)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        # Closing alone would not be noticed if a tool has forked, and so holds a copy of the socket.
        with self._connection, suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _feed(self, data: bytes) -> None:
        if not data:
            raise InvalidRequest(f"it is too complex. {self._limits}", field="grammar")
        self._received += data
        if len(self._received) < HEADER.size:
            return
        (answer, length), payload = HEADER.unpack_from(self._received), self._received[HEADER.size :]
        if len(payload) < length:
            return
        if answer == Answer.REFUSED:
            raise InvalidRequest(" ".join(payload.decode().split())[:300], field="grammar")
        if answer == Answer.MISMATCH:
            raise InvalidRequest("the reply so far does not match the grammar", field="generated")
        if answer == Answer.BUSY:
            raise BackendOverloaded("The worker cannot start a process for the grammar.")
        self.allowed, self._received = payload, b""


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary, in a server process that lasts until `close`.

    The first grammar starts the server, which spares a worker that sees none the time and the memory.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, size: int, end_ids: frozenset[int], *, max_seconds: float
    ) -> None:
        """`size` is the width of the logits. Raises `ValueError` for a tokenizer that cannot be used."""
        if not tokenizer.is_fast or not end_ids:
            raise ValueError("it takes a tokenizer.json and an end token")
        self._tokenizer = tokenizer
        self._size = max(size, len(tokenizer))
        self._end_ids = sorted(end_ids)
        self._max_seconds = max_seconds
        self._limits = (
            f"A grammar may take {max_seconds:g} s of CPU time to compile, as long for each token, "
            f"and {MAX_GRAMMAR_BYTES // 2**20} MiB of memory."
        )
        self._server: subprocess.Popen[bytes] | None = None
        self._is_serving = False

    async def compile(self, grammar: Grammar, reply: list[int]) -> Matcher:
        """A matcher that has read `reply`. The caller has to close it. Cancelling stops the work at once.

        Raises `InvalidRequest`, `UnsupportedOption`, `BackendOverloaded` or `FatalError`.
        """
        if self._server is None:
            self._start()
        # Other replies may be waiting for the same server, so a cancel leaves its set-up running.
        await asyncio.shield(self._setup)
        if not self._is_serving:
            raise UnsupportedOption("this model does not support it", field="grammar")
        matcher = Matcher(self._connect(), self._limits)
        try:
            await matcher.start(_task(grammar, reply))
        except BaseException as error:
            matcher.close()
            if isinstance(error, InvalidRequest):
                self.check()  # A server that died before it forked looks like a matcher at its limit.
            raise
        return matcher

    def check(self) -> None:
        """Raises `FatalError` if the server is gone. It reads no grammar, so no caller can cause that."""
        if self._server is not None and self._server.poll() is not None and self._is_serving:
            raise FatalError("The grammar server has died.")

    def close(self) -> None:
        """Ends the server. Matchers that are still open are not affected."""
        if self._server is not None:
            self._server.kill()
            self._server.wait()
            self._control.close()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        command = [sys.executable, "-P", grammar_server.__file__]
        with theirs:
            try:
                # What llguidance prints as it crashes may quote a caller's grammar. In a group of its own,
                # the server cannot be hit by a signal to drain before it has begun to ignore those.
                self._server = subprocess.Popen(
                    command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL, process_group=0
                )
            except OSError as error:
                self._control.close()
                raise BackendOverloaded("The worker cannot start a process for the grammar.") from error
        self._setup = asyncio.get_running_loop().run_in_executor(None, self._send_vocabulary)

    def _send_vocabulary(self) -> None:
        """Blocks until the server has read the vocabulary, or has refused it."""
        setup = Setup(
            tokenizer_json=self._tokenizer.backend_tokenizer.to_str(),
            vocabulary_size=self._size,
            end_ids=self._end_ids,
            parser_limits=PARSER_LIMITS,
            max_seconds=self._max_seconds,
            max_bytes=MAX_GRAMMAR_BYTES,
        )
        reason = ""
        with suppress(OSError), self._control.makefile("rb") as incoming:
            self._control.sendall(pickle.dumps(setup))
            if incoming.read(HEADER.size) == HEADER.pack(Answer.READY, 0):
                self._control.setblocking(False)
                self._is_serving = True
                return
            reason = incoming.read().decode().partition("\n")[0][:300]
        logger.warning("Grammars do not work with this tokenizer: {}", reason or "the server ended early")

    def _connect(self) -> socket.socket:
        """A socket with a new matcher process at its other end."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"!"], [theirs.fileno()])
            except OSError as error:
                ours.close()
                self.check()
                raise BackendOverloaded("The grammar server is not answering.") from error
        ours.setblocking(False)
        return ours


def _task(grammar: Grammar, reply: list[int]) -> Task:
    if isinstance(grammar.value, str):
        return Task(is_regex=True, text=grammar.value, reply=reply)
    # That key sets the compiler's options, and could bring the whitespace back.
    schema = {key: value for key, value in grammar.value.items() if key != "x-guidance"}
    return Task(is_regex=False, text=to_json(schema).decode(), reply=reply)
