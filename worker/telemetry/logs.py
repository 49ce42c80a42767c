"""Log output. Chat text appears only at the level `trace`."""

import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from loguru import logger

from worker._util.terminal_text import printable

if TYPE_CHECKING:
    from loguru import Message, Record

_mask = ContextVar[Callable[[str], str]]("mask", default=str)


def configure_logs(level: str, *, as_json: bool) -> None:
    """Send the log to stderr, as text or as a JSON object on each line. A second call replaces the first."""
    logger.remove()
    logger.configure(patcher=_clean)
    # `diagnose` would print the values of variables, keys among them.
    if as_json:
        logger.add(_write_json, level=level.upper(), format="{message}", diagnose=False)
    else:
        logger.add(sys.stderr, level=level.upper(), format=_line, diagnose=False)
    logging.lastResort = _LibraryLog(logging.WARNING)


@contextmanager
def masking(mask: Callable[[str], str]) -> Iterator[None]:
    """Pass each line through `mask` that is logged in this block, or in a task or thread that it starts."""
    token = _mask.set(mask)
    try:
        yield
    finally:
        _mask.reset(token)


def log_exception(what: str, error: BaseException) -> None:
    """Log where an unexpected error arose. The message may quote a chat, so only `trace` shows it."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("{}: {} (--log-level trace shows its message)\n{}", what, type(error).__name__, frames)
    logger.trace("{}: {}", what, _mask.get()(str(error)))


class _LibraryLog(logging.Handler):
    """Passes on to our log what libraries write with `logging`, such as a failure to export spans."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        try:
            logger.log(level, "{}: {}", record.name, self.format(record))
        except Exception:  # A library's bad format string must not fail its caller.
            self.handleError(record)


def _clean(record: "Record") -> None:
    record["message"] = printable(_mask.get()(record["message"]))


def _line(record: "Record") -> str:
    reply = "{extra[reply_id]} " if "reply_id" in record["extra"] else ""
    return f"<dim>{{time:YYYY-MM-DD HH:mm:ss.SSS}}</dim> <level>{{level: <7}}</level> {reply}{{message}}\n"


def _write_json(message: "Message") -> None:
    record = message.record
    line = {
        "time": record["time"].isoformat(timespec="milliseconds"),
        "level": record["level"].name.lower(),
        "message": record["message"],
        **record["extra"],
    }
    print(json.dumps(line, default=str), file=sys.stderr, flush=True)
