"""What a backend is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from worker.protocol import (
    GenerationControls,
    JsonObject,
    Message,
    SamplingParameters,
    ScoredToken,
    TokenResponse,
    ToolChoice,
    ToolDefinition,
    UncheckedCall,
    WorkParameters,
)

ANSWER_SHARE = 4
"""Old turns of a chat give way until the context divided by this is left for the answer."""

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "top_k": (0, -1),
    "top_p": (1,),
    "typical_p": (1,),
    "temperature": (1,),
    "repetition_penalty": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "min_p": (0,),
    "logit_bias": ({},),
    "top_n_tokens": (0,),
    "seed": (-1,),
}
_ONLY_FOR_SAMPLING = ("top_k", "top_p", "typical_p", "min_p", "temperature", "seed")
# Below this, dividing logits overflows, and the draw is greedy in all but name.
_COLDEST_TEMPERATURE = 1e-5


class GenerateStreamParameters(SamplingParameters, GenerationControls):
    details: bool = True

    @classmethod
    def from_work_parameters(cls, params: WorkParameters) -> Self:
        controls = {name: getattr(params, name) for name in GenerationControls.model_fields}
        return cls(**dict(params.sampling_parameters), **controls)

    def normalized(self) -> Self:
        """The same meaning in one spelling: an option with no effect is `None`, and greedy is
        `do_sample=False` with no sampling option set."""
        changes: dict[str, Any] = {
            name: None for name, neutral in _NEUTRAL_VALUES.items() if getattr(self, name) in neutral
        }
        cold = self.temperature is not None and self.temperature < _COLDEST_TEMPERATURE
        if not self.do_sample or cold or self.top_p == 0:
            changes |= dict.fromkeys(_ONLY_FOR_SAMPLING) | {"do_sample": False}
        return self.model_copy(update=changes)


@dataclass(slots=True, kw_only=True)
class Token:
    """`len()` is the text's length, so never test a token for truth."""

    text: str
    """Empty while a character is incomplete. A special token carries its spelling, such as `</s>`."""
    logprob: float | None = None
    id: int = -1
    special: bool = False
    top: tuple[ScoredToken, ...] = ()
    reasoning: bool = False
    """The text is part of the model's reasoning, not of its answer."""

    def __len__(self) -> int:
        return len(self.text)

    def to_token_response(self, request_id: str) -> TokenResponse:
        return TokenResponse(
            request_id=request_id,
            text=self.text,
            log_prob=self.logprob,
            token_id=self.id,
            special=self.special,
            top_tokens=self.top,
        )


@dataclass(slots=True, kw_only=True)
class GenerateStreamRequest:
    inputs: str | list[int] | list[Message]
    parameters: GenerateStreamParameters
    generated: tuple[Token, ...] = ()
    """The reply so far, without reasoning. The backend goes on after it, and streams only what is new."""
    conversation: str = ""
    """Equal between the turns of one chat, so that they can meet the same prefix cache."""
    tools: tuple[ToolDefinition, ...] = ()
    """Only for a backend with the option `tools`, whose server makes and parses calls itself."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def remaining_tokens(self) -> int:
        """`max_new_tokens` covers the whole reply; this is what is left of it."""
        return self.parameters.max_new_tokens - len(self.generated)

    def prompt_tokens_in(self, server_count: int | None) -> int | None:
        """What a server counts as its input includes the reply so far."""
        return None if server_count is None else max(server_count - len(self.generated), 0)

    @property
    def generated_text(self) -> str:
        return "".join(token.text for token in self.generated)

    @property
    def generated_ids(self) -> list[int] | None:
        """`None` when some ids are unknown or another model's: continue from the text then."""
        ids = [token.id for token in self.generated]
        return None if -1 in ids else ids


@dataclass(slots=True, kw_only=True)
class StreamDetails:
    generated_tokens: int
    """In this stream, not counting the request's `generated`."""
    seed: int | None = None
    finish_reason: Literal["length", "eos_token", "stop_sequence", "tool_calls"]
    prompt_tokens: int | None = None
    tool_calls: tuple[UncheckedCall, ...] = ()


@dataclass(slots=True, kw_only=True)
class GenerateStreamResponse:
    """One item of a stream. The last has `details`, and may have a token too."""

    token: Token | None = None
    generated_text: str | None = None
    details: StreamDetails | None = None
    error: str | None = None
    prompt_tokens: tuple[ScoredToken, ...] = ()
    """With `prompt_logprobs`, on or before the first token, unless the request has `generated`."""

    @property
    def is_end(self) -> bool:
        return self.details is not None or self.generated_text is not None

    @property
    def is_error(self) -> bool:
        return self.error is not None


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    input: Literal["ids", "text", "messages"]
    """The form in which it wants a chat. A raw prompt comes as ids or, otherwise, as text."""
    options: frozenset[str] = frozenset()
    """The parameters that it honours, besides `max_new_tokens`, `do_sample` and `stop`."""
    continues_from: Literal["ids", "text"] | None = None
    """How it goes on after `generated`. With `None` it is asked for the whole reply again."""
    continues_grammar: bool = False
    """Whether a grammar takes `generated` into account. If not, such a reply is asked for again."""
    fingerprint: str = ""
    """Equal between backends whose token ids mean the same."""
    model_id: str | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    adds_special_tokens: bool = False
    """Whether it tokenizes text with the tokenizer's own additions, such as a BOS."""


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """The operator's settings. A `chat_worker.backends` entry point is called with these."""

    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    max_context: int | None = None
    concurrency: int = 16
    settings: Mapping[str, str] = field(default_factory=dict)
    """`--backend-option NAME=VALUE`, for what only one kind of backend has. Refuse unknown names."""

    urls: tuple[str, ...] = ()
    route: str | None = None
    """Replaces the path of the streaming route."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra: JsonObject = field(default_factory=dict)
    """Sent with every request, under the job's own `extra`."""
    key: str | None = field(default=None, repr=False)
    basic_auth: tuple[str, str] | None = field(default=None, repr=False)

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    """`int8` or `nf4`."""
    kv_memory: int | None = None
    """In bytes. `None` sizes the cache from free memory."""
    threads: int | None = None
