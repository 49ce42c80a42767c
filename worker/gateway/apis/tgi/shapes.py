"""What TGI's routes answer with, for `/openapi.json`. A test holds real responses against these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from worker.gateway.view import Notices


class Token(TypedDict):
    """A token of the prompt or the reply."""

    id: int
    text: str
    logprob: float
    special: bool


class GenerationDetails(TypedDict):
    """How a reply ended and, unless it was streamed, its tokens."""

    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    input_length: int
    seed: int | None
    cached_tokens: NotRequired[int]
    estimated: NotRequired[bool]
    prefill: NotRequired[list[Token]]
    tokens: NotRequired[list[Token]]
    top_tokens: NotRequired[list[list[Token]]]
    best_of_sequences: NotRequired[list[dict[str, Any]]]


class Generation(Notices):
    """The continuation of a prompt."""

    generated_text: str
    details: NotRequired[GenerationDetails]


class GenerationEvent(Notices):
    """A token of a stream. The last one has the whole text."""

    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: GenerationDetails | None


class TgiError(TypedDict):
    """An error in TGI's shape."""

    error: str
    code: str
    error_type: NotRequired[str]
