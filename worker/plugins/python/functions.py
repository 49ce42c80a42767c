"""Marked functions, as the tools and hooks that the reply pipeline runs."""

import inspect
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any, get_args

import docstring_parser
from pydantic import ValidationError

from worker.errors import ToolError, describe_validation
from worker.plugins.base import (
    CallContext,
    PromptContext,
    Question,
    ReplyContext,
    Rewrite,
    ToolResult,
    ToolSpec,
)
from worker.plugins.decorators import HookMark, ToolMark
from worker.plugins.python.results import tool_result
from worker.plugins.python.signatures import Arguments, named_parameters
from worker.plugins.threads import PluginLoop, ThreadedCall
from worker.protocol import Final, JsonObject, ToolCall, WorkRequest

_PARAMETERS_BY_STAGE = {
    "before_prompt": ("input", "request", "context"),
    "before_call": ("call", "context"),
    "after_call": ("call", "result", "context"),
    "on_text": ("text", "request", "context"),
    "after_reply": ("final", "usage", "request"),
}

_Returned = str | ToolResult | Question


class FunctionTool:
    """A function marked `@tool`, with a schema from its type hints and descriptions from its docstring."""

    def __init__(self, function: Callable[..., Any], mark: ToolMark, loop: PluginLoop) -> None:
        parameters = named_parameters(function)
        self._context_names = [parameter.name for parameter in parameters if _is_context(parameter)]
        self._arguments = Arguments(parameter for parameter in parameters if not _is_context(parameter))
        self._function = function
        # Validators and lazy results are the plugin's code too, so they run where the function does.
        self._threaded = ThreadedCall(self._run, loop, is_async=inspect.iscoroutinefunction(function))
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        descriptions = {item.arg_name: item.description for item in docstring.params if item.description}
        summary = (docstring.description or "").strip()
        schema = self._arguments.schema(descriptions)
        approval = mark.approval
        self.spec = ToolSpec(
            name=mark.name,
            description=summary if mark.description is None else mark.description,
            parameters=schema,
            idempotent=mark.idempotent,
            timeout=mark.timeout,
            approval=_Approval(_bound(approval, function), schema, loop) if callable(approval) else approval,
        )

    async def __call__(self, arguments: JsonObject, context: CallContext) -> _Returned:
        result: _Returned = await self._threaded({"arguments": arguments, "context": context})
        return result

    def _run(self, arguments: JsonObject, context: CallContext) -> _Returned | Awaitable[_Returned]:
        try:
            values = self._arguments.read(arguments)
        except ValidationError as error:  # A validator can ask more than the schema says.
            raise ToolError(f"Invalid {describe_validation(error)}") from None
        result = self._function(**values, **{name: deepcopy(context) for name in self._context_names})
        return _result_later(result) if inspect.isawaitable(result) else tool_result(result)


class _Approval:
    """A tool's function that says whether a call needs the user's approval."""

    def __init__(self, function: Callable[..., Any], schema: JsonObject, loop: PluginLoop) -> None:
        try:
            inspect.signature(function).bind("arguments", "context")
        except TypeError:
            raise TypeError("its approval function must take the arguments and the context") from None
        properties: Any = schema["properties"]
        self._defaults = {name: about["default"] for name, about in properties.items() if "default" in about}
        self._function = ThreadedCall(
            lambda arguments, context: function(arguments, context),  # It may name them as it likes.
            loop,
            is_async=inspect.iscoroutinefunction(function),
        )

    async def __call__(self, arguments: JsonObject, context: CallContext) -> bool:
        given = {"arguments": self._defaults | arguments, "context": context}
        return bool(await self._function(deepcopy(given)))


class FunctionHook:
    """A function marked `@hook`. Only the method of its own stage is ever called.

    The function gets copies, so that a change made in place is logged like any other.
    """

    def __init__(self, name: str, function: Callable[..., Any], mark: HookMark, loop: PluginLoop) -> None:
        self.name = name
        self._function = ThreadedCall(function, loop, is_async=inspect.iscoroutinefunction(function))
        self._wanted = list(inspect.signature(function).parameters)
        if unknown := [name for name in self._wanted if name not in _PARAMETERS_BY_STAGE[mark.stage]]:
            raise TypeError(
                f"{mark.stage} offers {', '.join(_PARAMETERS_BY_STAGE[mark.stage])}, but not {unknown[0]}"
            )

    async def before_prompt(self, context: PromptContext) -> Rewrite | None:
        input = deepcopy(context.input)
        returned = await self._run(input=input, request=context.request, context=context.reply)
        if isinstance(returned, Rewrite):
            return returned
        input = input if returned is None else returned
        if isinstance(input, str) and not isinstance(context.input, str):
            raise TypeError("a chat must stay a list of messages: as text it would skip the chat template")
        return None if input == context.input else Rewrite(input)

    async def before_call(self, call: ToolCall, context: CallContext) -> JsonObject | None:
        call = call.model_copy(deep=True)
        returned: JsonObject | None = await self._run(call=call, context=context)
        return call.arguments if returned is None else returned

    async def after_call(self, call: ToolCall, result: str, context: CallContext) -> str | None:
        call = call.model_copy(deep=True)
        returned: str | None = await self._run(call=call, result=result, context=context)
        return returned

    async def on_text(self, text: str, request: WorkRequest, context: ReplyContext) -> str | None:
        returned: str | None = await self._run(text=text, request=request, context=context)
        return returned

    async def after_reply(self, final: Final, request: WorkRequest) -> None:
        await self._run(final=deepcopy(final), usage=final.usage, request=request)

    async def _run(self, **offered: object) -> Any:
        return await self._function({name: offered[name] for name in self._wanted})


async def _result_later(result: Awaitable[object]) -> _Returned:
    return tool_result(await result)


def _bound(function: Callable[..., Any], tool: Callable[..., Any]) -> Callable[..., Any]:
    """The function as a method of the tool's own instance, if it was written in that class."""
    if inspect.ismethod(tool):
        for cls in type(tool.__self__).__mro__:
            for name, member in vars(cls).items():
                if member is function:
                    method: Callable[..., Any] = getattr(tool.__self__, name)
                    return method
    return function


def _is_context(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "context"
    hints = (parameter.annotation, *get_args(parameter.annotation))
    return CallContext in hints or ReplyContext in hints
