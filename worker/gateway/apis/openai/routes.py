"""The routes for OpenAI's clients, which TGI's clients use for chat too."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace

from aiohttp import web

from worker.client import Reply
from worker.gateway.apis.openai import render as shapes
from worker.gateway.apis.openai.render import ClientQuirks
from worker.gateway.apis.openai.request import ChatBody, CompletionBody, OpenAiBody
from worker.gateway.auth import Caller
from worker.gateway.bodies import Json
from worker.gateway.catalog import PLACEHOLDERS
from worker.gateway.context import RequestContext
from worker.gateway.relay import Translator, collect, relay
from worker.gateway.sse import frame
from worker.gateway.tokens import WholeReply, best_first
from worker.queue.status import QueueStatus

FINGERPRINT = "chat-worker"


async def chat_completions(context: RequestContext) -> web.StreamResponse:
    given = await context.body()
    reader = _recognize(context, given)
    body = ChatBody.read(given)
    scored, hints = body.wants_logprobs, body.dropped_options
    async with context.bound_replies(body.submission()) as (model, replies):
        head = _head(
            "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model, replies
        )
        if body.stream:
            chunks = [shapes.ChatChunks(head, i, reader, scored=scored, hints=hints) for i in range(body.n)]
            return await _stream(context, body, reader, head, replies, chunks)
        outcomes = await collect(context.gateway.service, replies, with_tokens=scored)
    choices = [shapes.chat_choice(index, outcome, scored=scored) for index, outcome in enumerate(outcomes)]
    return context.respond({**head, "choices": choices, **_totals(outcomes, body.n, hints)})


async def completions(context: RequestContext) -> web.StreamResponse:
    given = await context.body()
    reader = _recognize(context, given)
    body = CompletionBody.read(given)
    submission, scored = body.submission(), body.logprobs is not None
    echoes = [prompt if body.echo else "" for prompt in body.prompt]
    async with context.bound_replies(submission) as (model, replies):
        head = _head("cmpl", "text_completion", model, replies)
        if body.stream:
            chunks = [
                shapes.TextChunks(head, index, reader, scored=scored, echo=echoes[index // body.n])
                for index in range(len(replies))
            ]
            return await _stream(context, body, reader, head, replies, chunks)
        outcomes = await collect(context.gateway.service, replies, with_tokens=submission.options["logprobs"])

    if body.only_scores:
        outcomes = list(map(_without_answer, outcomes))
    choices: list[Json] = []
    for number, echo in enumerate(echoes):
        candidates = outcomes[number * submission.copies :][: submission.copies]
        for outcome in best_first(candidates)[: body.n] if submission.copies > body.n else candidates:
            scores = shapes.TextScores().of(outcome.prompt, outcome.tokens) if scored else None
            reason = shapes.finish_reason(outcome.final)
            choices.append(shapes.text_choice(len(choices), echo + outcome.final.text, scores, reason))
    return context.respond({**head, "choices": choices, **_totals(outcomes, submission.copies)})


async def list_models(context: RequestContext) -> web.Response:
    caller, gateway = context.caller(), context.gateway
    queues = await gateway.catalog.status(await gateway.catalog.names())
    queues.sort(key=lambda queue: queue.model != gateway.catalog.default)
    return context.respond({"object": "list", "data": [_model(queue, caller) for queue in queues]})


async def show_model(context: RequestContext) -> web.Response:
    caller, gateway = context.caller(), context.gateway
    [queue] = await gateway.catalog.status(
        [await gateway.catalog.resolve(context.request.match_info["name"])]
    )
    return context.respond(_model(queue, caller))


def _model(queue: QueueStatus, caller: Caller) -> Json:
    return {
        "id": queue.model,
        "object": "model",
        "created": 0,
        "owned_by": FINGERPRINT,
        "tools": sorted(filter(caller.may_use, queue.tools)),
    }


def _recognize(context: RequestContext, body: Json) -> ClientQuirks:
    """TGI's own manual has people send `model: "tgi"` from other clients too, but those name themselves."""
    model, agent = body.get("model"), context.request.headers.get("User-Agent", "")
    if not isinstance(model, str) or model not in PLACEHOLDERS or re.search("(?i)openai", agent):
        return ClientQuirks.OPENAI
    if "hf_hub" in agent:
        context.for_tgi = True
    if "hf_hub" in agent or model != "tgi":
        return ClientQuirks.OPENAI
    context.for_tgi, context.reads_only_events = True, body.get("stream") is True
    # It sends every option that it knows, if only as null.
    return ClientQuirks.TEXT_GENERATION if "tool_prompt" in body else ClientQuirks.TEXT_GENERATION_0_7


def _head(prefix: str, kind: str, model: str, replies: Sequence[Reply]) -> Json:
    return {
        "id": f"{prefix}-{replies[0].id}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": FINGERPRINT,
    }


def _totals(outcomes: Sequence[WholeReply], copies: int, hints: Sequence[str] = ()) -> Json:
    finals = [outcome.final for outcome in outcomes]
    names = [name for final in finals for name in final.dropped_options]
    return {"usage": shapes.usage(finals, copies), **shapes.dropped([*names, *hints])}


def _without_answer(outcome: WholeReply) -> WholeReply:
    """A worker makes at least one token, which a request to score the prompt did not ask for."""
    usage = replace(outcome.final.usage, completion_tokens=0)
    final = replace(outcome.final, text="", finish_reason="length", usage=usage)
    return WholeReply(final=final, prompt=outcome.prompt)


async def _stream(
    context: RequestContext,
    body: OpenAiBody,
    reader: ClientQuirks,
    head: Json,
    replies: Sequence[Reply],
    translators: Sequence[Translator],
) -> web.StreamResponse:
    async with context.open_stream() as stream:
        finals = await relay(context.gateway.service, replies, translators, stream)
        if body.stream_options.include_usage:
            await stream.write(frame({**head, "choices": [], "usage": shapes.usage(finals, body.n)}))
        if reader is ClientQuirks.OPENAI:
            await stream.write(b"data: [DONE]\n\n")
    return stream.response
