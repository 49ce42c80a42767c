"""Turns a request's body into a submission, with the stored responses and the plugins that it names."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import to_json

from worker.errors import CallNotFound, ContextOverflow, InvalidRequest, ReplyNotFound
from worker.gateway.apis.responses import ids
from worker.gateway.apis.responses.approvals import Approvals, approvals_in
from worker.gateway.apis.responses.items import InputItem, Reference, our_chat, read_item
from worker.gateway.apis.responses.render import Head
from worker.gateway.apis.responses.request import ResponseBody
from worker.gateway.apis.responses.stored import StoredResponses, Summary
from worker.gateway.apis.responses.tools import needing_approval, offered
from worker.gateway.auth import ANYONE, Caller
from worker.gateway.bodies import MAX_MESSAGES, Json, Submission
from worker.gateway.context import RequestContext
from worker.gateway.errors import PreviousResponseNotFound
from worker.gateway.intake import Intake
from worker.gateway.options import GatewayOptions
from worker.protocol import ApprovalRequest
from worker.queue.kept import Turn


class _Thread(NamedTuple):
    """What a request goes on from."""

    turn: str | None
    size: int
    chat: list[Json]
    summary: Summary
    """Of the previous response, whose output is in no turn yet."""


class Resumed(NamedTuple):
    """A request whose decisions have been stored, and the response that acts on them."""

    reply_id: str
    head: Head
    wants_stream: bool


async def admit(
    context: RequestContext, intake: Intake, stored: StoredResponses
) -> tuple[Submission, Head] | Resumed:
    """Read the request, and store its turn. If it is not queued after all, call `stored.release`.

    A request with decisions has no turn, and nothing to queue: it resumes a paused reply.
    """
    body = await intake.read(ResponseBody.read)
    items = await _resolved(body.input, stored, intake)
    if approvals := approvals_in(items, body.previous_response_id):
        return await _resume(context, body, approvals, stored)
    model = await context.gateway.catalog.resolve(body.model, context.caller())
    plugins = await _plugins(context, model) if body.wants_plugins else {}
    tools = offered(body.tools, body.tool_choice, plugins)
    thread = await _thread(body.previous_response_id, stored, intake)
    names = _as_listed(tools.labels, plugins, context.caller())
    submission = body.submission(our_chat(items, thread.summary.open_calls), tools, names)
    submission.options["pause_for"] = [ApprovalRequest.type]  # The API has no item for a tool's question.
    if asking := sorted(needing_approval(body.tools, plugins) & tools.labels.keys()):
        asking = _as_listed(asking, plugins, context.caller())
        own = submission.options.get("require_approval", [])
        submission.options["require_approval"] = [*own, *asking] if isinstance(own, list) else own
    context.spellings = submission.spellings
    submission = await intake.admit(submission._replace(model=model))

    [added] = submission.inputs
    assert not isinstance(added, str)
    turn = [*thread.summary.messages, *added]
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat = [*instructions, *thread.chat, *turn]
    if not (turn if thread.turn else chat):
        raise InvalidRequest("Field required", field="input")
    content = to_json(turn)
    _check_length(chat, thread.size + len(content), context.gateway.options)

    named = [name for name in submission.options.get("plugins", ()) if isinstance(name, str)]
    labels = {
        name: label for label, names in plugins.items() for name in names if name in named or label in named
    }
    head = Head(
        fields=body.echo() | {"model": model, "created_at": int(time.time())},
        labels=labels | tools.labels,
        spellings=submission.spellings,
        dropped_options=body.dropped_options,
        with_logprobs=body.wants_logprobs,
        turn=await context.gateway.service.new_turn_id(model, thread.turn) if body.store else None,
        thread_bytes=thread.size + len(content),
    )
    options = submission.options
    if body.store or body.background:
        options["attachment"] = to_json(head).decode()
    if head.turn is not None:
        options["keep_for"] = keep_for = context.gateway.options.response_retention
        new = Turn(head.turn, thread.turn, content, options["tenant"], keep_for, options["deadline"])
        try:
            await context.gateway.service.on_kept(new.id, lambda store: store.add_turn(new))
        except ReplyNotFound:
            raise PreviousResponseNotFound(str(body.previous_response_id)) from None
    return submission._replace(inputs=[chat]), head


async def _resume(
    context: RequestContext, body: ResponseBody, approvals: Approvals, stored: StoredResponses
) -> Resumed:
    """Store the decisions. This needs no worker, as a fleet whose replies are all paused may have none."""
    caller, service, reply_id = context.caller(), context.gateway.service, approvals.reply_id
    try:
        info = await service.info(reply_id)
        if caller is not ANYONE and info.tenant != caller.tenant:
            raise ReplyNotFound
    except ReplyNotFound:
        raise CallNotFound("that request for approval is unknown, or has expired", field="input") from None
    try:
        _, head = await stored.head(ids.response_id(reply_id))
    except ReplyNotFound:
        if body.background:
            raise InvalidRequest("the paused response was not stored", field="background") from None
        plugins = await _plugins(context, info.model)
        head = Head(
            fields=body.echo() | {"model": info.model, "created_at": int(time.time()), "store": False},
            labels={name: label for label, names in plugins.items() for name in names} | approvals.labels,
            spellings={},
            dropped_options=body.dropped_options,
            with_logprobs=body.wants_logprobs,
        )
    state = await service.decide(reply_id, approvals.choices, caller)
    head = head.of_segment(reply_id, approvals.segment(state))
    return Resumed(reply_id, replace(head, fields=head.fields | {"background": body.background}), body.stream)


async def _thread(previous_id: str | None, stored: StoredResponses, intake: Intake) -> _Thread:
    if previous_id is None:
        return _Thread(None, 0, [], Summary({}, [], {}))
    try:
        previous = await stored.get(previous_id)
        chat = await stored.input_of(previous.head, intake)
    except ReplyNotFound:
        raise PreviousResponseNotFound(previous_id) from None
    if previous.summary is None and previous.outcome["status"] == "completed":
        problem = "that response asks for approval: answer it with mcp_approval_response items"
        raise InvalidRequest(problem, field="previous_response_id")
    if previous.summary is None:
        raise InvalidRequest("that response has not ended yet", field="previous_response_id")
    return _Thread(previous.head.turn, previous.head.thread_bytes, chat, previous.summary)


async def _plugins(context: RequestContext, model: str) -> dict[str, list[str]]:
    """The plugins of the model's workers, each with those of its tools that the caller may use."""
    caller = context.caller()
    [queue] = await context.gateway.service.status([model])
    whole = caller.whole_plugins(queue)
    usable = {
        label: sorted(tools if label in whole else filter(caller.may_use, tools))
        for label, tools in queue.plugins.items()
    }
    return {label: tools for label, tools in usable.items() if tools}


def _as_listed(names: Collection[str], plugins: Mapping[str, Sequence[str]], caller: Caller) -> list[str]:
    """Names of tools, with a plugin's name in place of all of its own where the key lists only that."""
    for label, tools in plugins.items():
        if set(tools) <= set(names) and not all(map(caller.may_use, tools)):
            names = [label, *sorted(set(names) - set(tools))]
    return list(names)


async def _resolved(items: Sequence[InputItem], stored: StoredResponses, intake: Intake) -> list[InputItem]:
    """The items, with each reference replaced by the item that it names."""
    references = {place: item.id for place, item in enumerate(items) if isinstance(item, Reference)}
    found = await stored.items(references, intake)
    return [read_item(found[place]) if place in found else item for place, item in enumerate(items)]


def _check_length(chat: Sequence[Json], size: int, options: GatewayOptions) -> None:
    """A thread may grow as far as the chat of a client that sends all of it each time."""
    text = sum(len(message["content"]) for message in chat)
    if text > options.max_text_bytes or size > options.max_body_bytes:
        raise ContextOverflow("with the earlier responses, it is larger than a body may be", field="input")
    if len(chat) > MAX_MESSAGES:
        raise ContextOverflow(f"a chat may have at most {MAX_MESSAGES} messages", field="input")
