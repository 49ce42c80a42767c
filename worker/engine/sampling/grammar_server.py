"""Runs llguidance outside the worker: a server that holds the vocabulary, and forks for each reply.

Grammars come from callers, and one can overflow llguidance's stack, or keep it busy for minutes. In a
process of its own it can be limited and killed. grammar.py runs this file by its path, and the file imports
nothing of the package, so that the server is small, has no threads, and forks quickly.

The worker sends a pickled `Setup` on standard input, and then one end of a socket pair for each reply. On
that socket it sends a pickled `Task`, and then each token. Every message is answered by one frame.
"""

import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from enum import IntEnum
from typing import Any, TypedDict

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

HEADER = struct.Struct("<BI")
"""A frame's `Answer`, and the length of what follows."""
TOKEN = struct.Struct("<I")

# At most one space, and only after a separator: given the chance, a model may write whitespace for ever.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A process that uses more CPU time than this, at first and for each token, gives way to the engine.
_ORDINARY_COMPILE_SECONDS = 0.1
_ORDINARY_MASK_SECONDS = 0.005
_LOW_PRIORITY = 10


class Answer(IntEnum):
    """What a frame holds."""

    READY = 0
    """Nothing: the server has read the vocabulary."""
    MASK = 1
    """A bit for each token that may come next."""
    REFUSED = 2
    """What is wrong with the grammar, or with the tokenizer."""
    MISMATCH = 3
    """Nothing: the reply so far does not match the grammar."""
    BUSY = 4
    """Nothing: the system cannot start another process."""


class Setup(TypedDict):
    """What holds for every grammar."""

    tokenizer_json: str
    vocabulary_size: int
    end_ids: list[int]
    parser_limits: dict[str, Any]
    max_seconds: float
    """The CPU time for compiling a grammar, and again for each token."""
    max_bytes: int


class Task(TypedDict):
    """One reply's grammar, as a regular expression or as a schema in JSON, and its tokens so far."""

    is_regex: bool
    text: str
    reply: list[int]


def serve(control: socket.socket) -> None:
    """Forks a matcher for each socket that arrives, until the worker closes `control`."""
    # A signal for the whole process group must not fail the replies that a draining worker is finishing.
    # Ignoring SIGCHLD has the system reap the matchers.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    setup: Setup = pickle.load(control.makefile("rb"))
    try:
        tokenizer = LLTokenizer(
            setup["tokenizer_json"], n_vocab=setup["vocabulary_size"], eos_token=setup["end_ids"]
        )
    except ValueError as error:
        _send(control, Answer.REFUSED, str(error).encode())
        return
    _send(control, Answer.READY)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, suppress(ConnectionError):
            try:
                is_child = os.fork() == 0
            except OSError:
                _send(connection, Answer.BUSY)
                continue
            if is_child:
                try:
                    control.close()
                    _MatcherProcess(connection, setup).run(tokenizer)
                finally:
                    os._exit(0)


class _MatcherProcess:
    """The forked process of one reply. At a limit it just dies, and the worker sees its socket close."""

    def __init__(self, connection: socket.socket, setup: Setup) -> None:
        self._connection = connection
        self._setup = setup
        self._ordinary_seconds = _ORDINARY_COMPILE_SECONDS

    def run(self, tokenizer: LLTokenizer) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        self._limit_memory()
        incoming = self._connection.makefile("rb")
        task: Task = pickle.load(incoming)
        self._start_timer()
        try:
            definition = _definition(task)
        except ValueError as error:
            _send(self._connection, Answer.REFUSED, str(error).encode())
            return
        limits = LLParserLimits(**self._setup["parser_limits"])
        matcher = LLMatcher(tokenizer, definition, log_level=0, limits=limits)
        if not matcher.is_error() and not all(self._consume(matcher, token) for token in task["reply"]):
            _send(self._connection, Answer.MISMATCH)
            return
        mask = matcher.compute_bitmask()
        while not matcher.is_error():
            _send(self._connection, Answer.MASK, mask)
            self._consume(matcher, *TOKEN.unpack(incoming.read(TOKEN.size)))
            mask = matcher.compute_bitmask()
        _send(self._connection, Answer.REFUSED, matcher.get_error().encode())

    def _consume(self, matcher: LLMatcher, token_id: int) -> bool:
        self._start_timer()
        self._ordinary_seconds += _ORDINARY_MASK_SECONDS
        return matcher.consume_token(token_id)

    def _start_timer(self) -> None:
        """The timer counts CPU time, so a busy host fails no grammar. Its signal ends the process."""
        signal.setitimer(signal.ITIMER_PROF, self._setup["max_seconds"])

    def _limit_memory(self) -> None:
        # Only Linux enforces the limit, and lets a process volunteer for its out-of-memory killer.
        with suppress(OSError, ValueError):
            limit = psutil.Process().memory_info().vms + self._setup["max_bytes"]
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")

    def _watch(self) -> None:
        """Ends the process as soon as the worker hangs up. llguidance works without the GIL."""
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLHUP)
        while not hang_up.poll(50):
            if time.process_time() > self._ordinary_seconds:
                with suppress(PermissionError):  # The worker runs at a lower priority already.
                    os.setpriority(os.PRIO_PROCESS, os.getpid(), _LOW_PRIORITY)
        os._exit(0)


def _definition(task: Task) -> str:
    if task["is_regex"]:
        return LLMatcher.grammar_from_regex(task["text"])
    return LLMatcher.grammar_from_json_schema(task["text"], overrides=_JSON_LAYOUT)


def _send(connection: socket.socket, answer: Answer, payload: bytes = b"") -> None:
    connection.sendall(HEADER.pack(answer, len(payload)) + payload)


if __name__ == "__main__":
    serve(socket.socket(fileno=sys.stdin.fileno()))
    os._exit(0)  # Freeing the vocabulary would only keep the worker waiting.
