"""A chat inference worker whose replies outlive it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.client import Client, Reply
    from worker.errors import Refusal, ToolError
    from worker.plugins.base import CallContext, Question, ReplyContext, ToolResult
    from worker.plugins.decorators import hook, tool
    from worker.protocol import ImagePart, Message, ToolCall, WorkRequest
    from worker.sync_client import SyncClient, SyncReply

__all__ = [
    "CallContext",
    "Client",
    "ImagePart",
    "Message",
    "Question",
    "Refusal",
    "Reply",
    "ReplyContext",
    "SyncClient",
    "SyncReply",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "WorkRequest",
    "hook",
    "tool",
]

# Every process imports this package, so each name is loaded only when it is asked for.
_HOMES = {
    "client": ("Client", "Reply"),
    "errors": ("Refusal", "ToolError"),
    "plugins.base": ("CallContext", "Question", "ReplyContext", "ToolResult"),
    "plugins.decorators": ("hook", "tool"),
    "protocol": ("ImagePart", "Message", "ToolCall", "WorkRequest"),
    "sync_client": ("SyncClient", "SyncReply"),
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"worker.{module}"), name)
        raise AttributeError(f"module 'worker' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
