"""What a backend is asked, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from worker.errors import ConfigError, describe_validation
from worker.protocol import (
    OPTIONS,
    GenerationControls,
    ImagePart,
    JsonObject,
    Message,
    SamplingParameters,
    ScoredToken,
    TokenResponse,
    ToolChoice,
    ToolDefinition,
    Trait,
    UncheckedCall,
    WorkParameters,
    declare,
    fields_with,
)

ANSWER_SHARE = 4
"""Old turns of a chat give way until the context divided by this is left for the answer."""
IMAGE_TOKENS_GUESS = 750
"""About how many tokens an image or a file has, where only a server knows."""
IMAGE_MARK = "\U000f0002"
"""Stands for an image in a prompt's text. No text of a chat can hold it."""

_NEUTRAL_VALUES = {name: declared.neutral for name, declared in OPTIONS.items() if declared.neutral}
_ONLY_FOR_SAMPLING = fields_with(Trait.SAMPLING, SamplingParameters, GenerationControls)
# Below this, dividing logits overflows, and the draw is greedy in all but name.
_COLDEST_TEMPERATURE = 1e-5


class GenerateStreamParameters(SamplingParameters, GenerationControls):
    """The options that a backend is given, as one flat model."""

    details: bool = declare(True, Trait.UNIVERSAL)
    """For compatibility only: nothing reads it."""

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
    """One token from a backend. Its `len()` is that of its text, so test it with `is None`, not for truth."""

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
class Route:
    """A conversation's way through a pool of servers. The pool notes its choice here, for the next turn."""

    name: str = ""
    """A digest of the caller's name for the conversation, if it has one."""
    last_server: str = ""
    """The one that served the turn before."""
    server: str = ""
    has_failed: bool = False
    """The last attempt on `server` failed or stalled."""


@dataclass(slots=True, kw_only=True)
class GenerateStreamRequest:
    """What a backend is asked for: one pass of the model, or the rest of one."""

    inputs: str | list[int] | list[Message]
    parameters: GenerateStreamParameters
    images: tuple[ImagePart, ...] = ()
    """The images of a chat that comes as text or ids, in order. Text has an `IMAGE_MARK` in the place of
    each, and ids have its `Capabilities.image_text`. Messages hold their images themselves."""
    tenant: str = ""
    """Whose request it is. A cache of prompts must not be shared between tenants."""
    generated: tuple[Token, ...] = ()
    """The reply so far, without reasoning. The backend goes on after it, and streams only what is new."""
    reasoning: tuple[Token, ...] = ()
    """The reasoning that came before `generated`. Only for a backend that `continues_reasoning`, which goes
    on with the thought if `generated` is empty. `max_new_tokens` has been lowered by these already."""
    unset: frozenset[str] = frozenset()
    """The sampling options that the caller left out, for which the model's own defaults apply. Any other
    that is `None` is turned off."""
    seed_is_ours: bool = False
    """The worker chose the seed, so that a takeover can repeat the reply. Leave it out if it is refused."""
    markers: tuple[str, ...] = ()
    """The markup that the worker reads in the reply. A server that would strip such special tokens must be
    asked to keep them."""
    conversation: str = ""
    """Equal between the turns of one chat, so that they can meet the same prefix cache."""
    route: Route | None = field(default=None, compare=False, repr=False)
    """For the worker's own pool of servers."""
    tools: tuple[ToolDefinition, ...] = ()
    """Only for a backend with the option `tools`, whose server makes and parses calls itself."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def remaining_tokens(self) -> int:
        """`max_new_tokens` covers the whole reply; this is what is left of it."""
        return self.parameters.max_new_tokens - len(self.generated)

    def prompt_tokens_in(self, server_count: int | None) -> int | None:
        """The prompt's share of what a server counted as its input, which includes the reply so far."""
        so_far = len(self.reasoning) + len(self.generated)
        return None if server_count is None else max(server_count - so_far, 0)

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
    """How a stream ended."""

    generated_tokens: int
    """In this stream, not counting the request's `generated`."""
    seed: int | None = None
    finish_reason: Literal["length", "eos_token", "stop_sequence", "tool_calls"]
    prompt_tokens: int | None = None
    cached_tokens: int | None = field(default=None, compare=False)
    """How many of the prompt's tokens were found in a cache."""
    reasoning_tokens: int | None = None
    """How many of `generated_tokens` were reasoning, where the server counts them."""
    tool_calls: tuple[UncheckedCall, ...] = ()
    server_data: JsonObject | None = None
    """What the server attached to this turn. The backend gets it back, in `Message.server_data`."""


@dataclass(slots=True, kw_only=True)
class GenerateStreamResponse:
    """One item of a stream. The last has `details`, and may have a token too."""

    token: Token | None = None
    generated_text: str | None = None
    details: StreamDetails | None = None
    error: str | None = None
    """For compatibility only: raise an error instead."""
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
    """What a backend can do."""

    input: Literal["ids", "text", "messages"]
    """The form in which it wants a chat. A raw prompt comes as ids or, otherwise, as text."""
    options: frozenset[str] = frozenset()
    """The parameters that it honours, besides `max_new_tokens`, `do_sample` and `stop`."""
    continues_from: Literal["ids", "text"] | None = None
    """How it goes on after `generated`. With `None` it is asked for the whole reply again."""
    continues_grammar: bool = False
    """Whether a grammar takes `generated` into account. If not, such a reply is asked for again."""
    continues_reasoning: bool = False
    """Whether it goes on after a request's `reasoning`. If not, the model has to think again."""
    media: frozenset[str] = frozenset()
    """The types of message parts that it takes besides text, which are `image` and `file`. Files need
    messages as input."""
    image_placeholder: str = ""
    """For a backend that takes ids and images: the token that the model's template writes for an image."""
    image_text: Callable[[ImagePart], str] | None = field(default=None, compare=False)
    """The text that replaces that placeholder, before tokenizing. It blocks, and raises `InvalidRequest`."""
    fingerprint: str = ""
    """Equal between backends whose token ids mean the same. A worker takes no jobs while it is changed."""
    model_id: str | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_concurrency: int | None = None
    """How many streams it can serve at once. A worker claims no more jobs than that."""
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
    """`--backend-option NAME=VALUE`, for what only one kind of backend has. See `BackendSettings`."""

    urls: tuple[str, ...] = ()
    route: str | None = None
    """Replaces the path of the streaming route."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra: JsonObject = field(default_factory=dict)
    """Sent with every request, under the job's own `extra`."""
    key: str | None = field(default=None, repr=False)
    basic_auth: tuple[str, str] | None = field(default=None, repr=False)
    write_interval: float = 0
    """For how many seconds the worker gathers tokens. Reading streams only that often adds no delay."""

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    """`int8` or `nf4`."""
    kv_memory: int | None = None
    """In bytes. `None` sizes the cache from free memory."""
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("concurrency", 1), ("max_context", 2), ("threads", 1)):
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise ConfigError(f"--{name.replace('_', '-')} must be at least {least}.")


class BackendSettings(BaseModel, frozen=True):
    """The `--backend-option`s of one kind of backend. Subclass it, with a field for each."""

    @classmethod
    def parse(cls, settings: Mapping[str, str]) -> Self:
        """Read `BackendOptions.settings`. Raises `ConfigError` for an unknown name or a bad value."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if unknown := settings.keys() - known:
            raise ConfigError(
                f"--backend-option: this backend has no option {min(unknown)!r}. It has {', '.join(known)}."
            )
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError(f"--backend-option {describe_validation(error)}") from None
