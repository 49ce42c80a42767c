"""Replies in our own shapes, which follow the events of the Python API. No I/O.

Fields are listed one by one, because events also hold what only the next worker may see.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import assert_never

from worker.client import ReplyInfo
from worker.gateway.apis.openai.render import tool_call
from worker.gateway.bodies import Json
from worker.gateway.sse import frame
from worker.gateway.view import ShownToken, Update, as_number, notices
from worker.protocol import ToolCall
from worker.protocol import events as ev
from worker.protocol.state import ReplyState
from worker.queue.finished import FinishedReply


def frames(index: int, update: Update) -> Iterator[bytes]:
    """The event as readers get it, with its cursor as its id."""
    event = update.event
    if (fields := _fields(update)) is not None:
        yield frame({"type": event.type, **fields, "worker": event.worker}, id=event.cursor)


def progress(
    info: ReplyInfo, last: ev.Event | None, state: ReplyState, pending: Sequence[ev.UserRequest]
) -> Json:
    """How a reply stands after its `last` event. The `state` matters only while it is open."""
    about = {"created": int(info.submitted_at), "last_event_id": last and last.cursor}
    if isinstance(last, ev.Final):
        return about | _ended(last)
    so_far: Json = {"text": state.text, "reasoning": state.reasoning}
    so_far["pending"] = [{"type": it.type, **_request(it), "event_id": it.cursor} for it in pending]
    # The state was read before the log, and the reply may have paused or resumed since.
    if pending and isinstance(last, ev.PausedResponse) and len(pending) == len(last.waits_for):
        return about | {"status": "paused", "position": None} | so_far
    status = "waiting" if info.state == "paused" else info.state
    return about | {"status": status, "position": info.position} | so_far


def finished(reply: FinishedReply) -> Json:
    """An entry of the feed of finished replies."""
    about = {"id": reply.id, "object": "reply", "model": reply.model}
    return about | {"user": reply.user, "metadata": reply.metadata} | _ended(reply.final)


def _ended(final: ev.Final) -> Json:
    if isinstance(final, ev.ErrorResponse):
        return {"status": "failed"} | _ending(final)
    return {"status": "cancelled" if final.finish_reason == "cancelled" else "completed"} | _ending(final)


def _fields(update: Update) -> Json | None:
    match event := update.event:
        case ev.TokenResponse():
            token = update.tokens[-1] if update.tokens else ShownToken(text="")
            fields: Json = {"text": event.text, "token_id": token.id, "log_prob": token.logprob}
            if token.top:
                fields["top_tokens"] = [asdict(it) | {"log_prob": as_number(it.log_prob)} for it in token.top]
            return fields if event.generated or event.text else None
        case ev.ReasoningResponse():
            return {"text": event.text}
        case ev.ToolCallResponse():
            return {"call": _call(event.call), "refusal": event.refusal}
        case ev.ApprovalRequest() | ev.InputRequest():
            return _request(event)
        case ev.PausedResponse():
            return {"timeout": event.timeout, "usage": _usage(event.usage)}
        case ev.DecisionResponse():
            details = {"arguments": event.arguments, "reason": event.reason, "answer": event.answer}
            return {"call_id": event.call_id, "outcome": event.outcome, **details}
        case ev.ProgressResponse():
            return {"call_id": event.call_id, "text": event.text, "fraction": event.fraction}
        case ev.DataResponse():
            return {"call_id": event.call_id, "name": event.name, "value": event.value}
        case ev.ToolResultResponse():
            images = {"images": [image.model_dump() for image in event.images]} if event.images else {}
            return {"call_id": event.call_id, "content": event.content, "failed": event.failed, **images}
        case ev.RewrittenPromptResponse():
            return {"hook": event.hook}  # Its details can quote the new prompt.
        case ev.ResetResponse():
            return {}
        case ev.GeneratedTextResponse() | ev.ErrorResponse():
            return _ending(event)
        case ev.AttemptStarted() | ev.PromptTokensResponse():
            return None
        case _:
            assert_never(event)


def _request(event: ev.UserRequest) -> Json:
    fields: Json = {"call_id": event.call_id, "schema": event.schema}
    if isinstance(event, ev.ApprovalRequest):
        return fields | {"call": _call(event.call)}
    return fields | {"question": event.question}


def _call(call: ToolCall) -> Json:
    return call.model_dump(exclude={"server_data"})


def _ending(final: ev.Final) -> Json:
    fields: Json = {"text": final.text, "usage": _usage(final.usage), "seed": final.seed}
    if isinstance(final, ev.ErrorResponse):
        return fields | {"error": {"message": final.error, "code": final.code, "retryable": final.retryable}}
    return fields | {
        "finish_reason": final.finish_reason,
        "reasoning": final.reasoning,
        "tool_calls": list(map(tool_call, final.tool_calls)),
        "messages": _messages(final),
        **notices(final),
        "dropped_options": final.dropped_options,
    }


def _messages(final: ev.GeneratedTextResponse) -> list[Json]:
    """What the reply adds to the chat, in the form that the next request takes."""
    calls = [*(step.tool_calls for step in final.steps), final.tool_calls]
    return [
        message | {"tool_calls": list(map(_kept_call, made))} if made else message
        for message, made in zip(final.messages, calls, strict=True)
    ]


def _kept_call(call: ToolCall) -> Json:
    return tool_call(call) | call.model_dump(include={"server_data"})


def _usage(usage: ev.Usage) -> Json:
    """The two counts, and those details that say something."""
    fields, blank = asdict(usage), asdict(ev.Usage())
    details = {name: value for name, value in fields.items() if value != blank[name]}
    return {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens} | details
