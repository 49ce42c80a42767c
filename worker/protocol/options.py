"""The options of a request."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from worker.protocol.messages import ToolChoice, ToolDefinition
from worker.protocol.values import MAX_INT32, JsonObject, Name, StoredModel, Text, TokenId


class Grammar(StoredModel):
    """What the reply has to match: a JSON schema, or a regular expression."""

    type: Literal["json", "regex"]
    value: JsonObject | Text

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


class SamplingParameters(StoredModel):
    """How tokens are drawn. `None` turns an option off."""

    max_new_tokens: int = Field(1024, ge=1, le=MAX_INT32)
    top_k: int | None = Field(None, ge=-1, le=MAX_INT32)
    top_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    temperature: float | None = Field(None, ge=0, le=1000)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    min_p: float | None = Field(None, ge=0, le=1)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=4096)


class GenerationControls(StoredModel):
    """The other options that a backend sees."""

    do_sample: bool = True
    seed: int | None = Field(None, ge=-1, lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    logprobs: bool = False
    """Fail unless tokens come with log-probabilities. Without it they do wherever that is free."""
    top_n_tokens: int | None = Field(None, ge=0, le=20)
    """How many of the likeliest tokens to list beside each one."""
    prompt_logprobs: bool = False
    grammar: Grammar | None = None
    watermark: bool = False
    ignore_eos: bool = False
    truncate: int | None = Field(None, ge=1, le=MAX_INT32)
    """Keep only this many tokens, from the prompt's end."""
    extra: JsonObject = {}
    """A remote server's own options, by its own names."""
    plugins: list[Name | PluginEntry] = Field([], max_length=256)
    """The worker's tools that this job may use."""


STRICT_OPTIONS = frozenset({"logprobs", "top_n_tokens", "prompt_logprobs", "grammar", "watermark"})
"""Options that change what a result means: refused, not dropped, where a backend lacks them."""


class WorkParameters(GenerationControls):
    sampling_parameters: SamplingParameters = SamplingParameters()
    plugin_max_depth: int = Field(4, ge=0, le=64)
    tools: list[ToolDefinition] = Field([], max_length=256)
    """The caller's own tools. A call to one ends the reply, with the reason `tool_calls`."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    tool_prompt: Text | None = None
    """The caller's own words on how to use the tools."""
    safety_level: int = Field(0, ge=0, le=9)
    on_overflow: Literal["error", "cut"] = "error"
    """What happens to a last message, or a raw prompt, that is too long by itself."""


OPTION_NAMES = frozenset({*SamplingParameters.model_fields, *WorkParameters.model_fields})
