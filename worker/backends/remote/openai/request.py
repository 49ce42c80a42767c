"""Spells a request in a server's dialect. No I/O."""

from dataclasses import dataclass
from typing import cast

from worker.backends.remote.openai.continuation import Continuation
from worker.backends.remote.openai.dialect import Dialect, Fields
from worker.backends.remote.openai.history import History
from worker.backends.remote.openai.media import with_media_from_user
from worker.backends.remote.openai.roles import arranged
from worker.backends.remote.openai.schemas import SchemaFlattener
from worker.backends.remote.tgi_facts import without_image_links
from worker.backends.remote.values import Json, section
from worker.errors import InvalidRequest, UnsupportedOption
from worker.interface import GenerateStreamRequest
from worker.protocol import Message, NamedTool

_OTHER_BUDGET_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way to write a request, for a server that may refuse the others."""

    budget: int | None
    """`None` leaves it to the server, which then writes until its context is full."""
    left_out: frozenset[str] = frozenset()
    """Names of fields that the server refuses. Only those that a request can do without are left out."""
    strictness: int = 0
    """How much the server's template demands of the order of roles."""
    short_ids: bool = False
    pads_reasoning: bool = False
    wraps_raw_arguments: bool = False
    """An old call's arguments that are no JSON object go inside one, for a server that parses them."""


class RequestBody:
    """The JSON of one request, without its model. Raises `InvalidRequest` or `UnsupportedOption`."""

    def __init__(
        self,
        dialect: Dialect,
        request: GenerateStreamRequest,
        so_far: Continuation,
        extra: Json,
        variant: Variant,
        *,
        breaks_links: bool,
    ) -> None:
        self.optional: set[str] = set()
        """The fields that the request can do without, at its top level."""
        self.attached: set[str] = set()
        """The fields that it can do without, in its messages."""
        self._dialect, self._request = dialect, request
        self._route = route = dialect.route_for(request)
        fields = self._input(so_far, variant) | self._tools()
        if breaks_links:
            fields = without_image_links(fields)
        fields |= self._options()
        _merge(fields, extra)
        self.optional -= extra.keys()
        # A null in `extra` takes out a field that a strict server refuses.
        self.fields = {
            name: value
            for name, value in fields.items()
            if value is not None and not (name in self.optional and name in variant.left_out)
        }
        self.fields["stream"] = True
        if variant.budget is not None:
            name = _OTHER_BUDGET_NAME[route.budget] if route.budget in variant.left_out else route.budget
            self.fields[name] = variant.budget

    def _input(self, so_far: Continuation, variant: Variant) -> Json:
        """The prompt or the messages, with the reply so far."""
        request, dialect = self._request, self._dialect
        if isinstance(request.inputs, str):
            fields: Json = {"prompt": request.inputs + request.generated_text}
            continues = bool(request.generated_text)
        else:
            chat = with_media_from_user(cast(list[Message], request.inputs))
            chat = arranged(chat, variant.strictness, dialect)
            continues = bool(so_far.prefill or so_far.thought)
            if continues:
                if chat[-1].role == "assistant":
                    raise InvalidRequest(
                        "The model server cannot continue a reply to an assistant's message."
                    )
                chat.append(Message(role="assistant", content=so_far.prefill, reasoning=so_far.thought))
            if variant.wraps_raw_arguments:
                chat = [_with_wrapped_arguments(message) for message in chat]
            history = History(
                chat,
                reasoning_fields=dialect.reasoning_fields,
                left_out=variant.left_out,
                short_ids=variant.short_ids,
                pads_reasoning=variant.pads_reasoning,
            )
            fields, self.attached = {"messages": history.messages}, history.attached
            if so_far.thought:  # Without it, the model would think anew.
                self.attached -= set(dialect.reasoning_fields)
        if not continues:
            return fields
        if self._route.continuation is None:
            raise InvalidRequest("The model server cannot continue this kind of reply.")
        return fields | dict(self._route.continuation)

    def _options(self) -> Json:
        """The job's options, without its stops: a server would strip one, and not say that it had."""
        request, route = self._request, self._route
        given = request.parameters.normalized()
        values = {name: value for name, value in given if value not in (None, {}) and value is not False}
        values.pop("logprobs", None)
        if not given.do_sample:
            values["temperature"] = 0
        if given.logprobs or given.top_n_tokens:
            values["logprobs"] = given.top_n_tokens or 0
        if given.grammar:
            values[given.grammar.type] = (
                given.grammar if given.grammar.type == "json" else given.grammar.value
            )
        if request.markers:
            values["markers"] = list(request.markers)
        for name, field in (("logprobs", "logprobs"), ("json", "grammar"), ("regex", "grammar")):
            if name in values and name not in route.options:
                raise UnsupportedOption(f"the model server has no {name} option on this route", field=field)

        turned_off = self._dialect.neutral.keys() - values.keys() - request.unset
        values |= {name: self._dialect.neutral[name] for name in turned_off}
        if self._dialect.is_hosted:
            self.optional |= {*turned_off, *route.always, "parallel_tool_calls"}
        if request.seed_is_ours:
            self.optional.add("seed")
        fields = dict(route.always)
        for name, spell in route.options.items():
            if name in values:
                _merge(fields, spell(values[name]))
        return fields

    def _tools(self) -> Json:
        """The tools, and which of them may be called."""
        request, choices = self._request, self._dialect.tool_choices
        tools, choice = request.tools, request.tool_choice
        if not tools or isinstance(request.inputs, str) or (choice == "none" and choice not in choices):
            return {}
        if isinstance(choice, NamedTool) and "named" not in choices:
            tools, choice = tuple(tool for tool in tools if tool.name == choice.name), "required"
        functions = [tool.model_dump() for tool in tools]
        if self._dialect.needs_flat_schemas:
            flatten = SchemaFlattener().flatten
            functions = [it | {"parameters": flatten(it["parameters"])} for it in functions]
        fields: Json = {"tools": [{"type": "function", "function": function} for function in functions]}
        if isinstance(choice, NamedTool):
            fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
        elif choice not in choices:
            raise UnsupportedOption("the model server cannot be made to call a tool", field="tool_choice")
        else:
            fields["tool_choice"] = choice
        if not request.parallel_tool_calls:
            fields["parallel_tool_calls"] = False
        return fields


def _with_wrapped_arguments(message: Message) -> Message:
    calls = [
        call.model_copy(update={"arguments": {"raw_arguments": call.raw_arguments}, "raw_arguments": ""})
        if call.raw_arguments
        else call
        for call in message.tool_calls
    ]
    return message.model_copy(update={"tool_calls": calls})


def _merge(fields: Json, more: Fields) -> None:
    """Add `more` to the fields. Arguments for the template join those that are there already."""
    for name, value in more.items():
        joins = name == "chat_template_kwargs" and isinstance(value, dict)
        fields[name] = section(fields, name) | value if joins else value
