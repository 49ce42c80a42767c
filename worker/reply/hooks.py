"""Runs the operator's hooks. One that fails or hangs blocks the reply, since it may be a guard."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from pydantic import TypeAdapter

from worker.errors import HookFailed, InvalidRequest, Refusal
from worker.plugins.base import Hooks, PromptContext, Rewrite
from worker.protocol import (
    Event,
    Final,
    Input,
    JsonObject,
    Message,
    Part,
    ReasoningResponse,
    RewrittenPromptResponse,
    TextPart,
    TokenResponse,
    ToolCall,
    WorkRequest,
    media_of,
    storable,
)
from worker.protocol.secrets import Mask
from worker.reply.channel import Channel
from worker.reply.journal import Journal
from worker.telemetry.logs import log_exception

HOOK_TIMEOUT = 60.0

_INPUT = TypeAdapter[str | list[Message]](Input)
_OBJECT = TypeAdapter[JsonObject](JsonObject)


async def before_prompt(
    hooks: Hooks,
    request: WorkRequest,
    journal: Journal,
    render: Callable[[str | list[Message]], Awaitable[str]],
) -> str | list[Message]:
    """The request's input after all hooks. What an earlier worker logged is not decided again."""
    logged = journal.state.rewrite
    pending = list(hooks.before_prompt) if journal.state.attempt is None else []
    names = [hook.name for hook in pending]
    if logged is not None and logged.hook in names:
        pending = pending[names.index(logged.hook) + 1 :]
    input = request.input
    if logged is not None:
        input = _with_data(logged.input, {part.digest: part.data for part in media_of(request.input)})
    channel = journal.channel
    for hook in pending:
        # `render` raises `InvalidRequest`.
        async with _guarded(hook.name, channel.mask, InvalidRequest), channel.of_reply() as reply:
            # A hook gets a copy, and an edit in place is logged like any other rewrite.
            context = PromptContext(request, input[:], render, reply)
            if (rewrite := await hook.before_prompt(context)) is None:
                if context.input == input:
                    continue
                rewrite = Rewrite(context.input)
            input, details = _INPUT.validate_python(rewrite.input), _OBJECT.validate_python(rewrite.details)
        input, details = _masked(input, channel.mask), channel.mask.object(details)
        stored = _with_data(input, {part.data: part.digest for part in media_of(request.input)})
        await journal.commit(
            RewrittenPromptResponse(request_id=request.id, hook=hook.name, input=stored, details=details)
        )
    return input


def _masked(input: str | list[Message], mask: Mask) -> str | list[Message]:
    if isinstance(input, str):
        return mask.text(input)

    def masked(message: Message) -> Message:
        calls = [
            call.model_copy(update={"arguments": mask.object(call.arguments)}) for call in message.tool_calls
        ]
        changes = {"tool_calls": calls, "reasoning": message.reasoning and mask.text(message.reasoning)}
        return message.map_text(mask.text).model_copy(update=changes)

    return list(map(masked, input)) if mask else input


def _with_data(input: str | list[Message], changes: Mapping[str, str]) -> str | list[Message]:
    """The input with other `data` in some of its media. The log names those of the request by digest."""
    if isinstance(input, str) or not changes:
        return input

    def changed(part: Part) -> Part:
        if isinstance(part, TextPart):
            return part
        return part.model_copy(update={"data": changes.get(part.data, part.data)})

    return [
        message.with_parts(map(changed, message.parts)) if message.parts else message for message in input
    ]


async def before_call(hooks: Hooks, call: ToolCall, channel: Channel) -> ToolCall:
    """The call, with the arguments that the hooks give it. Raises `Refusal`."""
    for hook in hooks.before_call:
        async with _guarded(hook.name, channel.mask), channel.of_call(call.id) as context:
            if (arguments := await hook.before_call(call, context)) is not None:
                call = ToolCall(**dict(call, arguments=arguments))
    return call


async def after_call(hooks: Hooks, call: ToolCall, result: str, channel: Channel) -> str:
    """The result, as the hooks want the model to read it. Raises `Refusal`."""
    for hook in hooks.after_call:
        async with _guarded(hook.name, channel.mask), channel.of_call(call.id) as context:
            result = _replaced(result, await hook.after_call(call, result, context))
    return result


async def on_text(hooks: Hooks, event: Event, journal: Journal) -> None:
    """Put the hooks' text in place of the text that a token or reasoning event shows."""
    if not isinstance(event, TokenResponse | ReasoningResponse):
        return
    original, request, channel = event.text, journal.job.request, journal.channel
    for hook in hooks.on_text:
        if event.text:
            async with _guarded(hook.name, channel.mask), channel.of_reply() as context:
                event.text = _replaced(event.text, await hook.on_text(event.text, request, context))
    if event.text != original:
        event.text = channel.mask.text(event.text)
    if isinstance(event, TokenResponse) and event.generated and event.raw_text is None:
        event.raw_text = None if event.text == original else original


async def after_reply(hooks: Hooks, final: Final, request: WorkRequest) -> None:
    """Show each hook how the reply ended. A failure is only logged, since nothing is left to block."""
    for hook in () if request.parameters.count_only else hooks.after_reply:
        try:
            async with asyncio.timeout(HOOK_TIMEOUT):
                await hook.after_reply(final, request)
        except Exception as error:
            log_exception(f"The hook {hook.name} failed", error)


def _replaced(text: str, replacement: object) -> str:
    if not isinstance(replacement, str | None):
        raise TypeError(f"a hook must return text or None, not {type(replacement).__name__}")
    return text if replacement is None else storable(replacement)


@asynccontextmanager
async def _guarded(name: str, mask: Mask, *shown: type[Exception]) -> AsyncIterator[None]:
    """Turns a hook's timeout or exception into `HookFailed`. A refusal and the `shown` errors pass."""
    try:
        async with asyncio.timeout(HOOK_TIMEOUT):
            yield
    except (Exception, SystemExit) as error:
        if isinstance(error, (Refusal, HookFailed, *shown)):
            if (message := storable(mask.text(str(error)))) != str(error):
                raise Refusal(message) from None
            raise
        log_exception(f"The hook {name} failed", error)
        raise HookFailed(f"The hook {name} failed, so the reply was blocked.") from error
