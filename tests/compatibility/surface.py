"""What users can write against, a line each. `python -m tests.compatibility.surface` pins what is new.

A name is looked up by importing the path that users write, so it may move if that path still leads to it.
"""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

import worker
from tests.docs.settings_page import commands
from worker import errors, protocol
from worker.gateway.server import ROUTES

PINNED = Path(__file__).with_name("surface.txt")
_IMPORTED = {
    "worker": worker.__all__,
    "worker.protocol": [
        *("WorkParameters", "SamplingParameters", "Usage", "ScoredToken"),
        *(kind.__name__ for kind in get_args(protocol.Event)),
    ],
    "worker.interface": [
        *("GenerateStreamParameters", "GenerateStreamRequest", "GenerateStreamResponse"),
        *("Token", "StreamDetails", "Capabilities"),
    ],
    "worker.backends.base": ["Backend", "BackendOptions"],
    "worker.backends.registry": ["create_backend"],
    "worker.testing.scripted": ["run_reply", "call", "approve", "deny", "answer", "ScriptedBackend"],
    "worker.testing.backend_contract": ["BackendContract"],
}
# Users get these and never import them, so their fields are promised and their modules are not.
_RESULTS = [
    "worker.client.ReplyInfo",
    "worker.client.FinishedReply",
    "worker.client.QueueStatus",
    "worker.queue.status.WorkerStatus",
    "worker.testing.scripted.Transcript",
]
# Public by their spelling, but only for our own code. The dumps pin how events are stored.
_NOT_PROMISED = re.compile(
    r"AttemptStarted|^event attempt$"
    r"|TokenResponse\.(raw_text|generated|reasoning|finish_reason|unseen_tokens|prompt_tokens|calls|server_data)$"
    r"|TokenResponse\.stop_sequence$"
    r"|TokenResponse\.(in_thought|cached_tokens|reasoning_tokens)$"
    r"|ApprovalRequest\.position$|InputRequest\.state$|PausedResponse\.waits_for$"
    r"|GenerateStreamRequest\.route$"
    r"|Message\.(joined|model_copy)"
    r"|Context\._interface$"
    r"|BackendContract\.test_|QueueStatus\.tools$"
)


def _describe(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters
        yield from (f"python {name}({parameter}=)" for parameter in parameters if parameter != "self")
    elif inspect.isclass(thing):
        fields = getattr(thing, "model_fields", None) or getattr(thing, "__dataclass_fields__", {})
        yield from (f"python {name}.{field}" for field in fields)
        for member, value in vars(thing).items():
            is_constructor = member == "__init__" and thing is worker.Client
            if is_constructor or (
                member[0] != "_" and isinstance(value, property | classmethod | type(_describe))
            ):
                yield from _describe(f"{name}.{member}", value)


def surface():
    paths = [f"{module}.{name}" for module, names in _IMPORTED.items() for name in names]
    lines = {line for path in paths for line in _describe(path, resolve_name(path))}
    lines |= {
        f"error {name} {kind.code}"
        for name, kind in vars(errors).items()
        if inspect.isclass(kind) and issubclass(kind, errors.ChatWorkerError)
    }
    lines |= {line for kind in map(resolve_name, _RESULTS) for line in _describe(kind.__name__, kind)}
    lines |= {f"event {kind.type}" for kind in get_args(protocol.Event)}
    lines |= {
        f"flag {name} {flag}"
        for name, command in commands().items()
        for p in command.params
        for flag in (*p.opts, *p.secondary_opts)
    }
    lines |= {f"route {method} {route}" for route, methods in ROUTES.items() for method in methods}
    lines |= {f"python worker.Reply.{name}" for name in vars(worker.Reply(None, "", None)) if name[0] != "_"}
    return {line for line in lines if not _NOT_PROMISED.search(line)}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
