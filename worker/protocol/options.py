"""The options of a request. Each is declared once, on its field, and every table of them is derived."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator
from pydantic_core import to_json

from worker.protocol.messages import ToolChoice, ToolDefinition
from worker.protocol.values import (
    MAX_INT32,
    JsonObject,
    Name,
    StoredModel,
    Text,
    TokenId,
    Trait,
    declarations,
    declare,
)

_STRICT = Trait.OPEN
_HINT = Trait.OPEN | Trait.HINT
_SAMPLING_HINT = _HINT | Trait.SAMPLING
_UNIVERSAL = Trait.OPEN | Trait.UNIVERSAL
_TEMPLATE_HINT = _HINT | Trait.TEMPLATE | Trait.ADDED

MAX_PLUGINS = 256
MAX_TEMPLATE_ARGUMENT_BYTES = 2**16
# What transformers, the servers and the templates themselves take for the chat, its tools or its rendering.
_RESERVED_ARGUMENT = re.compile(
    r"(loop_)?messages|system_message|conversations?|(available_|custom_|xml_|python_)?tools|documents"
    r"|chat_template(_kwargs)?|self"
    r"|add_generation_prompt|continue_final_message|tokenize(r_kwargs)?|truncation|padding|max_length"
    r"|return_\w+|\w+_tokens?",
    re.IGNORECASE,
)


# With this, an error is about the one branch that the value was meant for, and names neither.
_TEXT_OR_OBJECT = Discriminator(lambda value: "<text>" if isinstance(value, str) else "<object>")


class Grammar(StoredModel):
    """What the reply has to match: a JSON schema, or a regular expression."""

    type: Literal["json", "regex"]
    value: Annotated[Annotated[JsonObject, Tag("<object>")] | Annotated[Text, Tag("<text>")], _TEXT_OR_OBJECT]
    name: Name | None = declare(None, Trait.ADDED)
    """The caller's name for the schema, for servers that show it to the model."""
    strict: bool | None = declare(None, Trait.ADDED)
    """Whether a hosted API must enforce the schema, as the caller said. Other backends always do."""

    @model_validator(mode="after")
    def _value_fits_type(self) -> Self:
        if isinstance(self.value, str) != (self.type == "regex"):
            raise ValueError("a json grammar takes a schema object, and a regex grammar a string")
        return self


class PluginEntry(StoredModel):
    """An OpenAPI plugin, as an end user named it. Nothing here is verified, `trusted` included."""

    url: Text
    enabled: bool = True
    trusted: bool | None = None
    plugin_config: JsonObject | None = None


def _only_arguments(arguments: JsonObject) -> JsonObject:
    for name in filter(_RESERVED_ARGUMENT.fullmatch, arguments):
        raise ValueError(f"{name[:64]} is the worker's to set")
    if len(to_json(arguments)) > MAX_TEMPLATE_ARGUMENT_BYTES:
        raise ValueError(f"together they may have {MAX_TEMPLATE_ARGUMENT_BYTES} bytes")
    return arguments


_TemplateArguments = Annotated[JsonObject, AfterValidator(_only_arguments)]
_Plugin = Annotated[Annotated[Name, Tag("<text>")] | Annotated[PluginEntry, Tag("<object>")], _TEXT_OR_OBJECT]
_Effort = Annotated[str, Field(pattern="^[a-z]{1,16}$")]
_Biases = dict[TokenId, Annotated[float, Field(ge=-100, le=100)]]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}


class SamplingParameters(StoredModel):
    """How tokens are drawn. `None` leaves an option to the model's own default."""

    max_new_tokens: int = declare(1024, _UNIVERSAL, ge=1, le=MAX_INT32)
    top_k: int | None = declare(None, _SAMPLING_HINT, neutral=(0, -1), example=20, ge=-1, le=MAX_INT32)
    top_p: float | None = declare(None, _SAMPLING_HINT, neutral=(1,), example=0.9, ge=0, le=1)
    typical_p: float | None = declare(None, _SAMPLING_HINT, neutral=(1,), example=0.9, gt=0, le=1)
    temperature: float | None = declare(None, _SAMPLING_HINT, neutral=(1,), example=0.7, ge=0, le=1000)
    repetition_penalty: float | None = declare(None, _HINT, neutral=(1,), example=1.1, ge=0.001, le=1000)
    frequency_penalty: float | None = declare(None, _HINT, neutral=(0,), example=0.5, ge=-2, le=2)
    presence_penalty: float | None = declare(None, _HINT, neutral=(0,), example=0.5, ge=-2, le=2)
    min_p: float | None = declare(None, _SAMPLING_HINT, neutral=(0,), example=0.05, ge=0, le=1)
    logit_bias: _Biases | None = declare(None, _HINT, neutral=({},), example={5: -1.0}, max_length=4096)


class GenerationControls(StoredModel):
    """The other options that a backend sees."""

    do_sample: bool = declare(True, _UNIVERSAL)
    seed: int | None = declare(None, _SAMPLING_HINT, neutral=(-1,), example=2**64 - 1, ge=-1, lt=2**64)
    stop: list[_Stop] = declare([], _UNIVERSAL, max_length=64)
    logprobs: bool = declare(False, _STRICT, example=True)
    """Fail unless tokens come with log-probabilities. Without it they do wherever that is free."""
    top_n_tokens: int | None = declare(None, _STRICT, neutral=(0,), example=2, ge=0, le=20)
    """How many of the likeliest tokens to list beside each one."""
    prompt_logprobs: bool = declare(False, _STRICT, example=True)
    grammar: Grammar | None = declare(None, _STRICT, example={"type": "json", "value": _SCHEMA})
    watermark: bool = declare(False, _STRICT, example=True)
    ignore_eos: bool = declare(False, _HINT, example=True)
    truncate: int | None = declare(None, _HINT, example=64, ge=1, le=MAX_INT32)
    """Keep only this many tokens, from the prompt's end."""
    reasoning_effort: _Effort | None = declare(None, _TEMPLATE_HINT, example="none")
    """How much the model thinks, such as `low` or `high`. `none` turns thinking off where the model can."""
    chat_template_kwargs: _TemplateArguments = declare({}, _TEMPLATE_HINT, example={"enable_thinking": False})
    """Variables for the model's chat template."""
    extra: JsonObject = declare({}, Trait.HINT, example={})
    """A remote server's own options, by its own names."""
    plugins: list[_Plugin] = declare([], _UNIVERSAL, max_length=MAX_PLUGINS)
    """The worker's tools that this job may use."""


class WorkParameters(GenerationControls):
    """All of a request's options. Those declared here are for the worker, and no backend sees them."""

    sampling_parameters: SamplingParameters = SamplingParameters()
    plugin_max_depth: int = declare(4, _UNIVERSAL, ge=0, le=64)
    """How many rounds of calls the worker's tools get, before the model has to answer."""
    require_approval: list[Name] = declare([], _UNIVERSAL | Trait.ADDED, max_length=4096)
    """Those of the worker's tools whose calls wait for approval, besides the ones that ask by themselves."""
    tools: list[ToolDefinition] = declare([], _UNIVERSAL, max_length=256)
    """The caller's own tools. A call to one ends the reply, with the reason `tool_calls`."""
    tool_choice: ToolChoice = declare("auto", _UNIVERSAL)
    parallel_tool_calls: bool = declare(True, _UNIVERSAL)
    tool_prompt: Text | None = declare(None, _UNIVERSAL)
    """The caller's own words on how to use the tools."""
    safety_level: int = declare(0, _UNIVERSAL, ge=0, le=9)
    on_overflow: Literal["error", "cut"] = declare("error", _UNIVERSAL)
    """What happens to a last message, or a raw prompt, that is too long by itself."""
    keep_all_turns: bool = declare(False, _UNIVERSAL | Trait.ADDED)
    """A chat that is too long is an error, where it would otherwise lose its oldest turns."""
    input_is_ids: bool = declare(False, _UNIVERSAL | Trait.ADDED)
    """The raw prompt is token ids, in decimal and with spaces between them."""
    count_only: bool = declare(False, _UNIVERSAL | Trait.ADDED)
    """Generate nothing, and give the length of the whole prompt in the final event's usage."""


OPTIONS = declarations(SamplingParameters, WorkParameters)
OPTION_NAMES = frozenset(OPTIONS)
STRICT_OPTIONS = frozenset(
    name
    for name, declared in declarations(SamplingParameters, GenerationControls).items()
    if not declared.traits & (Trait.HINT | Trait.UNIVERSAL)
)
"""Options that change what a result means: refused, not dropped, where a backend lacks them."""
NEUTRAL_SAMPLING = {
    name: declared.neutral[0]
    for name, declared in declarations(SamplingParameters).items()
    if declared.neutral
}
"""The value that turns each sampling option off, for APIs in which an unset option means that."""
