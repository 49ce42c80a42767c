"""What a job requires of a worker, so that a fleet can mix releases and abilities.

A requirement is a name: `tool:NAME`, `media:TYPE`, or `field:NAME` for a field that the first release lacks.
A worker claims a job only if it meets all of them. A job that uses nothing new requires only its tools.
"""

from collections.abc import Iterable, Iterator
from typing import assert_never

from worker.protocol import events as ev
from worker.protocol.messages import Message, ToolCall, ToolDefinition, media_in
from worker.protocol.options import Grammar, SamplingParameters, WorkParameters
from worker.protocol.requests import WorkRequest
from worker.protocol.values import StoredModel, Trait, fields_with

_MODELS = (WorkRequest, WorkParameters, SamplingParameters, Grammar, ToolDefinition, Message, ToolCall)
_ADDED: dict[type, dict[str, object]] = {
    model: {name: model.model_fields[name].default for name in fields_with(Trait.ADDED, model)}
    for model in _MODELS
}
"""The default of each field that was added."""
_CALL_IDS = "field:calls.id"
_MARKUP = "field:markup"
_ONLY_SYSTEM = "chat:only_system"
APPROVALS = "reply:approvals"
"""Met by a worker that never runs a call which waits for the user."""


def met_by_worker(tools: Iterable[str], media: Iterable[str] = ()) -> set[str]:
    """The requirements that a worker of this release meets, with these tools and a backend for this media."""
    fields = (name for names in _ADDED.values() for name in names)
    return (
        {_CALL_IDS, _MARKUP, _ONLY_SYSTEM, APPROVALS}
        | _named("field", fields)
        | _named("tool", tools)
        | _named("media", media)
    )


def of_request(request: WorkRequest) -> set[str]:
    """What a job requires from its submission on."""
    tools = [plugin for plugin in request.parameters.plugins if isinstance(plugin, str)]
    required = _named("tool", tools) | _named("media", media_in(request.input)) | _of_fields(request)
    if not isinstance(request.input, str) and all(message.role == "system" for message in request.input):
        required.add(_ONLY_SYSTEM)  # The first release refuses such a chat.
    return required


def of_event(event: ev.Event) -> set[str]:
    """What a job requires once its log holds this event, which a worker without that would misread."""
    match event:
        case ev.TokenResponse():
            return _of_ending(event) if event.finish_reason else set()
        case ev.RewrittenPromptResponse():
            return _named("media", media_in(event.input)) | _of_fields(event.input)
        case ev.AttemptStarted():
            return {_MARKUP} if event.markup or event.constrained else set()
        case ev.ToolResultResponse():
            return _named("media", (image.type for image in event.images))
        case ev.ApprovalRequest() | ev.InputRequest() | ev.PausedResponse() | ev.DecisionResponse():
            return {APPROVALS}
        case ev.ProgressResponse() | ev.DataResponse():
            return set()  # The first release skips them, and they say nothing about what to do next.
        case ev.ReasoningResponse() | ev.ToolCallResponse() | ev.ResetResponse():
            return set()
        case ev.PromptTokensResponse() | ev.GeneratedTextResponse() | ev.ErrorResponse():
            return set()
        case _:
            assert_never(event)


def _of_ending(ending: ev.TokenResponse) -> set[str]:
    required = set()
    if ending.server_data or any(call.server_data for call in ending.calls):
        required.add("field:server_data")
    if any(call.id for call in ending.calls):
        required.add(_CALL_IDS)
    return required


def _named(kind: str, names: Iterable[str]) -> set[str]:
    return {f"{kind}:{name}" for name in names}


def _of_fields(value: object) -> set[str]:
    return _named("field", _added_fields(value))


def _added_fields(value: object) -> Iterator[str]:
    """The names of the added fields that are in use anywhere in a model, or in a list of models."""
    if isinstance(value, list):
        for item in value:
            yield from _added_fields(item)
    elif isinstance(value, StoredModel):
        defaults = _ADDED.get(type(value), {})
        for name, inner in vars(value).items():
            if name in defaults and inner != defaults[name]:
                yield name
            if inner and not isinstance(inner, str):
                yield from _added_fields(inner)
