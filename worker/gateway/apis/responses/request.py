"""The body of `POST /v1/responses`, as a submission and as what its response repeats. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from worker.errors import InvalidRequest
from worker.gateway import bodies
from worker.gateway.apis.responses.items import InputItem
from worker.gateway.apis.responses.tools import FunctionTool, McpTool, OfferedTools, Tool
from worker.gateway.bodies import MAX_MESSAGES, Json, Options, RequestModel, Submission
from worker.protocol import Name

MAX_ITEMS = 2 * MAX_MESSAGES
_MAX_ROUNDS = 64
_LOGPROBS = "message.output_text.logprobs"
NO_CONVERSATIONS = "conversations are not supported: use previous_response_id"
NO_COMPACTION = "compaction is not supported: a chat that is too long loses its oldest turns"


class _Format(RequestModel):
    """The form that the answer must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    json_schema: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def grammar(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "json", "value": {"type": "object"}}
        if self.json_schema is None:
            raise InvalidRequest("Field required", field="text.format.schema")
        return {"type": "json", "value": self.json_schema, "name": self.name or None, "strict": self.strict}

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        # The specification of Open Responses allows only null for the schema here.
        about = {"name": self.name, "description": None, "strict": bool(self.strict)}
        return {"type": self.type, "schema": None, **about}


class _Text(RequestModel):
    """The options of the answer's text."""

    format: _Format = _Format()


class _Reasoning(RequestModel):
    """How much the model is to think. All of its reasoning is shown, whichever summary is asked for."""

    without_effect: ClassVar[Collection[str]] = ("generate_summary",)

    effort: str | None = None
    summary: str | None = None


class ResponseBody(Options):
    """The body of `POST /v1/responses`."""

    without_effect: ClassVar[Collection[str]] = (
        *("service_tier", "stream_options", "client_metadata"),
        *("prompt_cache_retention", "prompt_cache_options"),
    )
    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "context_management": NO_COMPACTION,
        "prompt": "there is no store of prompts: use instructions and input",
        "moderation": "moderation is up to the workers' hooks",
        "messages": "this API calls it input",
        "response_format": "this API calls it text.format",
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "this API calls it max_output_tokens"),
    }

    model: Name | None = None
    input: list[InputItem] = Field([], max_length=MAX_ITEMS, fail_fast=True)
    instructions: str | None = None
    previous_response_id: Name | None = None
    stream: bool = False
    background: bool = False
    store: bool = True
    tools: list[Tool] = Field([], max_length=bodies.max_items("tools"), fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=0)
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_logprobs: int | None = None
    include: list[str] = Field([], fail_fast=True)
    text: _Text = _Text()
    reasoning: _Reasoning | None = None
    truncation: Literal["auto", "disabled"] = "auto"
    safety_identifier: bodies.UserName = None

    @field_validator("conversation", mode="before")
    @classmethod
    def _not_a_stored_chat(cls, given: Any) -> None:
        """In this API the field names a chat that the server keeps, and whose messages would be missing."""
        if given:
            raise ValueError(NO_CONVERSATIONS)

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or bool(self.top_logprobs)

    @property
    def wants_plugins(self) -> bool:
        return "plugins" in (self.model_extra or {}) or any(isinstance(tool, McpTool) for tool in self.tools)

    def submission(self, chat: list[Json], tools: OfferedTools, plugins: Sequence[str]) -> Submission:
        """The submission for this body, given the messages that it adds and the tools that it offers.

        `plugins` are the names by which the request asks for the workers' tools among those.
        """
        sampling = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "parallel_tool_calls")
        options, spellings = self.options(
            "input",
            max_new_tokens=("max_output_tokens", self.max_output_tokens),
            logprobs=("include", self.wants_logprobs or None),
            top_n_tokens=("top_logprobs", self.top_logprobs),
            grammar=("text.format", self.text.format.grammar()),
            tools=("tools", tools.functions),
            tool_choice=("tool_choice", tools.choice),
            reasoning_effort=("reasoning.effort", self.reasoning and self.reasoning.effort),
            keep_all_turns=("truncation", self.truncation == "disabled" or None),
            **{name: (name, getattr(self, name)) for name in sampling},
        )
        options.setdefault("user", self.safety_identifier)
        if plugins:
            options["plugins"], spellings["plugins"] = [*options.get("plugins", []), *plugins], "tools"
        if self.max_tool_calls is not None and options.get("plugins"):
            # Workers count rounds, so each round may have only one call.
            options["plugin_max_depth"] = min(self.max_tool_calls, _MAX_ROUNDS)
            options["parallel_tool_calls"] = False
        return Submission(self.model, [chat], options, spellings, stream=self.stream)

    def echo(self) -> Json:
        """The fields of the response object that repeat the request."""
        as_given = {
            *("instructions", "previous_response_id", "store", "background", "truncation", "metadata"),
            *("parallel_tool_calls", "max_tool_calls", "max_output_tokens"),
            *("safety_identifier", "prompt_cache_key", "user"),
        }
        choice = self.tool_choice
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            choice = choice | {"mode": choice.get("mode") or "auto"}
        return self.model_dump(include=as_given) | {
            "tools": [tool.echo() for tool in self.tools if isinstance(tool, FunctionTool | McpTool)],
            "tool_choice": choice,
            "text": {"format": self.text.format.echo()},
            "reasoning": self.reasoning and self.reasoning.model_dump(include={"effort", "summary"}),
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "top_p": 1.0 if self.top_p is None else self.top_p,
            "presence_penalty": self.presence_penalty or 0.0,
            "frequency_penalty": self.frequency_penalty or 0.0,
            "top_logprobs": self.top_logprobs or 0,
            "service_tier": "default",
        }
