"""The routes for the clients of text-generation-inference."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import ClassVar

from aiohttp import web
from pydantic import ConfigDict

from worker.errors import InvalidRequest
from worker.gateway.apis.openai.render import dropped
from worker.gateway.bodies import Copies, GrammarFormat, Json, Options, RequestModel, Submission, max_items
from worker.gateway.context import RequestContext
from worker.gateway.options import MAX_COPIES
from worker.gateway.relay import Piece, collect, relay
from worker.gateway.tokens import ShownToken, WholeReply, as_number, best_first
from worker.protocol import GeneratedTextResponse, Name, ResetResponse, ScoredToken

NEW_TOKENS = 100
UNLIMITED = 2**31 - 1
_NEUTRAL_WARPERS = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1, "min_p": 0}


class _Parameters(Options):
    unsupported: ClassVar[Mapping[str, str]] = {"adapter_id": "adapters are not supported"}

    max_new_tokens: int = NEW_TOKENS
    do_sample: bool = False
    best_of: Copies = 1
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    grammar: GrammarFormat = GrammarFormat(type="text")

    def submission(self, model: str | None, inputs: str) -> Submission:
        # In TGI, an option that only matters to sampling turns it on.
        given = self.model_extra or {}
        warped = any(given.get(name, neutral) != neutral for name, neutral in _NEUTRAL_WARPERS.items())
        if self.best_of > 1 and not (self.do_sample or given.keys() & _NEUTRAL_WARPERS):
            raise InvalidRequest("it needs sampling, so set do_sample", field="best_of")
        translated = {
            "max_new_tokens": self.max_new_tokens,
            "do_sample": self.do_sample or warped or self.best_of > 1,
            "logprobs": True if self.best_of > 1 else None,
            "top_n_tokens": self.top_n_tokens,
            "prompt_logprobs": self.decoder_input_details,
            "grammar": self.grammar.grammar("grammar"),
        }
        spellings = {"input": "inputs", "logprobs": "best_of", "prompt_logprobs": "decoder_input_details"}
        return self._submission(model, [inputs], self.best_of, translated, spellings)


class _Body(RequestModel):
    model_config = ConfigDict(extra="forbid")

    inputs: str
    parameters: _Parameters = _Parameters()
    stream: bool = False
    model: Name | None = None

    @property
    def echo(self) -> str:
        return self.inputs if self.parameters.return_full_text else ""


async def generate_either(context: RequestContext) -> web.StreamResponse:
    body = _Body.read(await context.body())
    return await _stream(context, body) if body.stream else context.respond([await _whole(context, body)])


async def generate(context: RequestContext) -> web.StreamResponse:
    return context.respond(await _whole(context, _Body.read(await context.body())))


async def generate_stream(context: RequestContext) -> web.StreamResponse:
    return await _stream(context, _Body.read(await context.body()))


async def info(context: RequestContext) -> web.Response:
    """Clients require all of these, though most describe one TGI server and mean nothing for a fleet."""
    caller, gateway = context.caller(), context.gateway
    length = gateway.options.max_context or UNLIMITED
    return context.respond(
        {
            "model_id": await gateway.catalog.resolve(None),
            "model_dtype": "unknown",
            "model_device_type": "unknown",
            "model_pipeline_tag": "text-generation",
            "router": "chat-worker",
            "version": version("chat-worker"),
            "max_concurrent_requests": UNLIMITED if caller.max_open is None else caller.max_open,
            "max_best_of": MAX_COPIES,
            "max_client_batch_size": MAX_COPIES,
            "max_stop_sequences": max_items("stop"),
            "max_input_length": length - 1,
            "max_input_tokens": length - 1,
            "max_total_tokens": length,
            "max_batch_total_tokens": UNLIMITED,
            "max_waiting_tokens": 0,
            "waiting_served_ratio": 0.0,
            "validation_workers": 1,
        }
    )


async def _whole(context: RequestContext, body: _Body) -> Json:
    parameters = body.parameters
    detailed = parameters.details or parameters.decoder_input_details
    async with context.bound_replies(parameters.submission(body.model, body.inputs)) as (_, replies):
        outcomes = await collect(context.gateway.service, replies, with_tokens=detailed or len(replies) > 1)
    best, *others = best_first(outcomes)
    context.headers["X-Reply-Id"] = best.final.request_id
    answer: Json = {"generated_text": body.echo + best.final.text, **dropped(best.final.dropped_options)}
    if detailed:
        answer["details"] = _details(best, parameters)
        if others:
            answer["details"]["best_of_sequences"] = [
                {"generated_text": body.echo + other.final.text, **_details(other, parameters)}
                for other in others
            ]
    return answer


async def _stream(context: RequestContext, body: _Body) -> web.StreamResponse:
    parameters = body.parameters
    if parameters.best_of > 1:
        raise InvalidRequest("the best cannot be known while streaming", field="best_of")
    if parameters.decoder_input_details:
        raise InvalidRequest("a stream has no place for them", field="decoder_input_details")
    async with (
        context.bound_replies(parameters.submission(body.model, body.inputs)) as (_, replies),
        context.open_stream() as stream,
    ):
        await relay(context.gateway.service, replies, [_Events(body)], stream)
    return stream.response


class _Events:
    """The last event carries both the last token and the result, so that token waits for the result."""

    def __init__(self, body: _Body) -> None:
        self._body = body
        self._count = 0
        self._held: ShownToken | None = None

    def __call__(self, piece: Piece) -> Iterator[Json]:
        match piece:
            case ShownToken():
                if self._held is not None:
                    yield self._event(self._held)
                self._count += piece.generated
                is_last = piece.is_last or self._count >= self._body.parameters.max_new_tokens
                self._held = piece if is_last else None
                if not is_last:
                    yield self._event(piece)
            case ResetResponse():
                self._count, self._held = 0, None
            case GeneratedTextResponse():
                yield self._event(self._held or ShownToken(text="", spelling="")) | {
                    "generated_text": self._body.echo + piece.text,
                    "details": _ending(piece) if self._body.parameters.details else None,
                    **dropped(piece.dropped_options),
                }

    def _event(self, token: ShownToken) -> Json:
        event = {"index": self._count, "token": _token(token), "generated_text": None, "details": None}
        return event | {"top_tokens": _top(token)} if self._body.parameters.top_n_tokens else event


def _ending(final: GeneratedTextResponse) -> Json:
    is_known = final.finish_reason in ("length", "eos_token")
    return {
        "finish_reason": final.finish_reason if is_known else "stop_sequence",
        "generated_tokens": final.usage.completion_tokens,
        "input_length": final.usage.prompt_tokens or 0,
        "seed": final.seed,
    }


def _details(outcome: WholeReply, parameters: _Parameters) -> Json:
    details = _ending(outcome.final) | {
        "prefill": list(map(_scored, outcome.prompt)),
        "tokens": list(map(_token, outcome.tokens)),
    }
    return details | {"top_tokens": list(map(_top, outcome.tokens))} if parameters.top_n_tokens else details


def _token(token: ShownToken) -> Json:
    return {
        "id": token.id,
        "text": token.spelling or token.text,
        "logprob": as_number(token.logprob),
        "special": token.spelling is not None,
    }


def _top(token: ShownToken) -> list[Json]:
    return list(map(_scored, token.top))


def _scored(token: ScoredToken) -> Json:
    logprob = as_number(token.log_prob)
    return {"id": token.token_id, "text": token.text, "logprob": logprob, "special": token.special}
