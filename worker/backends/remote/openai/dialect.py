"""What a dialect of OpenAI's API is made of, and what most servers have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from worker.backends.remote.errors import COMMON_WORDING, Wording
from worker.backends.remote.values import Json
from worker.interface import GenerateStreamRequest
from worker.protocol import NEUTRAL_SAMPLING

Fields = Mapping[str, Any]
Spelling = Callable[[Any], Fields]
"""From an option's value to the fields of a request."""

USAGE = {"stream_options": {"include_usage": True}}
NEUTRAL = {name: value for name, value in NEUTRAL_SAMPLING.items() if name != "logit_bias"}

# `unknown`: the server has no such field. `missing`: the request lacks one. `wants_reasoning`: it lacks the
# reasoning of an earlier turn. `no_tools`, `no_effort`: the server does not take the tools, or the effort.
# `roles`, `call_id`: its template refuses the chat's order of roles, or the id of a call. `media`: it
# speaks of images or files.
CHAT_WORDING = (
    *COMMON_WORDING,
    r"(?P<unknown>unknown|unrecognized|unsupported|not (supported|permitted|allowed)|extra_forbidden)",
    r"(?P<missing>missing|is required|signature)",
    r"(?P<wants_reasoning>reasoning_content\W* (.{0,40}must be (fully )?passed back|is (missing|required))"
    r"|missing\W+reasoning_content)",
    r"(?P<no_effort>reasoning[_ .]effort)",
    r"(?P<media>\bimage|multi-?modal|\bvision\b|\bfile(_data)?\b)",
    r"(?P<call_id>(tool.?call|call).?ids?\b|tool_calls\S*\.id\b)",
    r"(?P<roles>\broles?\b|system (message|prompt)|user query|alternate|successive|(first|last) message)",
)


@dataclass(frozen=True)
class Route:
    """What a server's chat route, or its completions route, takes."""

    options: Mapping[str, Spelling]
    """By our names. `json` gets a `Grammar`, `regex` a pattern, and `logprobs` the number of alternatives."""
    always: Fields = field(default_factory=USAGE.copy)
    budget: str = "max_tokens"
    fills_context: bool = False
    """Without a budget the server writes until its context is full, and not just a few tokens."""
    continuation: Fields | None = field(default_factory=dict)
    """Sent with a reply that is to go on. `None` if the server would start anew."""
    echoes: bool = False
    """The server sends and counts the reply so far as part of a continuation."""

    @property
    def declared_options(self) -> frozenset[str]:
        """The options, as `Capabilities` names them."""
        names = {"grammar" if name in ("json", "regex") else name for name in self.options} - {"markers"}
        return frozenset(names | {"extra"} | ({"top_n_tokens"} if "logprobs" in names else set()))


@dataclass(frozen=True)
class Preview:
    """How to make a server show the prompt of a chat request, without generating."""

    route: str
    read: Callable[[Json], object]
    fields: Fields = field(default_factory=dict)
    is_required: bool = False
    """Whether a reply is continued at all depends on the model, so every continuation is previewed."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One kind of server. It is recognized by `owner`, by `hosts`, or by its entry in `PROBE_ROUTES`."""

    chat: Route
    completions: Route
    tool_choices: frozenset[str] = frozenset({"auto", "none", "required", "named"})
    neutral: Fields = field(default_factory=NEUTRAL.copy)
    """The value that turns each sampling option off, where the model's default would apply otherwise."""
    reasoning_fields: tuple[str, ...] = ("reasoning_content",)
    """Under which names a message's reasoning is sent back."""
    throwaway_ids: str = "(?!)"
    """A pattern for the ids that the server makes up for calls. It takes any other in their place."""
    needs_flat_schemas: bool = False
    misreads_last_assistant: bool = False
    """The server continues a chat's last message if it is the assistant's, or takes it for the user's."""
    media: frozenset[str] = frozenset({"image"})
    """What it is sent besides text, if it does not say what it takes. It refuses what its model lacks."""
    image_probe_route: str | None = None
    """Reads a chat without generating, and refuses an image if the model takes none."""
    fetches_image_links: bool = False
    """It downloads a Markdown image that it finds in any text."""
    max_grammar_tokens: int | None = None
    wording: Wording = CHAT_WORDING
    owner: str | None = None
    """The `owned_by` of its models."""
    hosts: tuple[str, ...] = ()
    is_hosted: bool = False
    """The server may count our requests, so it is seldom checked. It may refuse any field of OpenAI's."""
    health_route: str | None = None
    """For a server whose list of models can be read while it is unhealthy."""
    info_route: str | None = None
    """Says more about the model than the list of models does."""
    setup_route: str | None = None
    """Says what the model can do, but costs too much to be read at every check."""
    lacks: Callable[[Json], Mapping[str, bool]] = lambda facts: {}
    """From all that the server says of itself to whether it lacks `continuation`, `tools` or an option."""
    preview: Preview | None = None
    continues_reasoning: bool = False
    """The reply's thought goes into a continuation, as far as the `preview` shows that it does."""
    one_model: bool = False
    """The server answers with its one model under any name."""
    lists_every_model: bool = False
    model_field: str | None = None
    """Sent in place of the model's name."""
    keep_alive: bool = True

    def route_for(self, request: GenerateStreamRequest) -> Route:
        return self.completions if isinstance(request.inputs, str) else self.chat
