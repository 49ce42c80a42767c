"""`@tool` and `@hook`. They only mark a function, which stays an ordinary one until a worker loads it."""

import inspect
import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, overload

Function = TypeVar("Function", bound=Callable[..., Any])
Stage = Literal["before_prompt", "before_call", "after_call", "on_text", "after_reply"]
Approval = bool | Callable[..., bool | Awaitable[bool]]

MAX_NAME_CHARS = 64
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]+")
_ATTRIBUTE = "__chat_worker_mark__"


@dataclass(frozen=True, kw_only=True)
class ToolMark:
    """What `@tool` leaves on a function."""

    name: str
    description: str | None
    timeout: float
    idempotent: bool
    approval: Approval = False


@dataclass(frozen=True)
class HookMark:
    """What `@hook` leaves on a function."""

    stage: str


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float = 30,
    idempotent: bool = False,
    approval: Approval = False,
) -> Callable[[Function], Function]: ...
def tool(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float = 30,
    idempotent: bool = False,
    approval: Approval = False,
) -> Function | Callable[[Function], Function]:
    """Let a model call this function or method. Its type hints give the schema, and its docstring the
    description. A parameter of type `CallContext` is filled in by the worker.

    Mark it `idempotent` if a call may run again after a worker died in the middle of it. With `approval`, a
    call waits until the user agrees. That is `True`, or a function of the arguments and the context that
    says whether to ask.
    """
    if function is not None and not callable(function):
        raise TypeError('@tool takes its options by name, as in @tool(name="weather")')
    if not 0 < timeout < math.inf:
        raise ValueError("a tool's timeout is a positive number of seconds")
    if not (isinstance(approval, bool) or callable(approval)):
        raise TypeError("a tool's approval is True, False, or a function of the arguments and the context")

    def decorate(function: Function) -> Function:
        chosen = function.__name__ if name is None else name
        if not is_tool_name(chosen):
            raise ValueError(f"{chosen!r} cannot name a tool: use 1 to {MAX_NAME_CHARS} of A-Z a-z 0-9 _ -")
        mark = ToolMark(
            name=chosen, description=description, timeout=timeout, idempotent=idempotent, approval=approval
        )
        return _marked(function, mark)

    return decorate if function is None else decorate(function)


@overload
def hook(stage: Stage, /) -> Callable[[Function], Function]: ...
@overload
def hook(function: Function, /) -> Function: ...
def hook(target: Stage | Function, /) -> Function | Callable[[Function], Function]:
    """Run this function or method at a stage of every reply. A bare `@hook` goes by the function's name.

    The function takes, by name, any of what its stage offers, and returns a replacement or `None`:

    - `before_prompt(input, request, context)` returns other input.
    - `before_call(call, context)` returns other arguments.
    - `after_call(call, result, context)` returns another result.
    - `on_text(text, request, context)` returns other text.
    - `after_reply(final, usage, request)` only observes: the reply has ended.

    Raise `Refusal` to refuse. Any other exception blocks the reply.
    """
    stage = target if isinstance(target, str) else target.__name__
    if stage not in get_args(Stage):
        raise ValueError(
            f'{stage!r} is no stage. Write @hook("STAGE"), with one of {", ".join(get_args(Stage))}'
        )
    if isinstance(target, str):
        return lambda function: _marked(function, HookMark(stage))
    return _marked(target, HookMark(stage))


def mark_of(value: object) -> ToolMark | HookMark | None:
    """The mark of a tool or hook. This runs none of the value's code, since it may be any object."""
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        value = value.__func__
    mark = inspect.getattr_static(value, _ATTRIBUTE, None)
    return mark if isinstance(mark, ToolMark | HookMark) else None


def is_tool_name(text: str) -> bool:
    """Whether model servers accept the text as a tool's name."""
    return 0 < len(text) <= MAX_NAME_CHARS and not _NOT_IN_A_NAME.search(text)


def as_tool_name(text: str) -> str:
    return _NOT_IN_A_NAME.sub("_", text).strip("_")[:MAX_NAME_CHARS] or "tool"


def unused_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """The name, with a number at its end if need be."""
    candidate, number = name, 1
    while is_taken(candidate):
        number += 1
        candidate = f"{name[: MAX_NAME_CHARS - 1 - len(str(number))]}_{number}"
    return candidate


def _marked(function: Function, mark: ToolMark | HookMark) -> Function:
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if is_generator or inspect.isclass(function):
        raise TypeError(f"{function.__name__} must be a function that returns its result")
    if mark_of(function) is not None:
        raise TypeError(f"{function.__name__} is already a tool or a hook")
    setattr(getattr(function, "__func__", function), _ATTRIBUTE, mark)
    return function
