"""What every request body shares: its JSON, and our options by name. No I/O."""

import hashlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from worker.errors import InvalidRequest, did_you_mean
from worker.gateway.meter import Meter
from worker.gateway.misspellings import names_meant_by
from worker.protocol import OPTION_NAMES, Name, WorkParameters
from worker.protocol.secrets import Secrets
from worker.queue.conversation import ConversationName

MAX_COPIES = 32
"""The most replies for one request, from `n`, `best_of` and a list of prompts."""
MAX_MESSAGES = 4096
MAX_CALLS = 8192
"""The limit for a whole chat. Each call has a message with its result, so no real chat comes near it."""
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 200_000
MAX_JSON_FIELDS = 8192
"""The limit for one object. Validation reports every bad field, which takes long for many."""
MAX_DROPPED_NAMES = 32
_MAX_NAME_CHARS = 64
_MAX_CALL_ID_CHARS = 256
_BLOCK_BYTES = 2**16

Json = dict[str, Any]
_Path = tuple[str | int, ...]
UserName = Annotated[Name | None, BeforeValidator(lambda name: None if name == "" else name)]
Copies = Annotated[int, Field(ge=1, le=MAX_COPIES)]

# Routes take and give the prompt's tokens in their own way, and only for a prompt that the caller wrote.
OPTIONS = OPTION_NAMES - {"sampling_parameters", "prompt_logprobs", "input_is_ids"}
# How vLLM, SGLang and llama.cpp are told what form an answer must have.
_OTHERS_GRAMMARS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
    *("allowed_token_ids", "json_schema", "regex", "ebnf"),
)


def max_items(option: str) -> int:
    """The workers' limit on a list."""
    return int(WorkParameters.model_fields[option].metadata[0].max_length)


def short_call_id(call_id: str) -> str:
    """A call's id, or a digest of it if it is longer than ours may be."""
    if len(call_id) <= _MAX_CALL_ID_CHARS:
        return call_id
    return "call_" + hashlib.sha256(call_id.encode()).hexdigest()[:24]


def given_twice(field: str) -> InvalidRequest:
    """The error for an option that has different values under two of its names."""
    return InvalidRequest("the request also gives it under another name", field=field)


def count_values(data: bytes | bytearray) -> int:
    """Count the values in a JSON document's arrays and objects, without the cost of building them."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > 2 * MAX_JSON_VALUES:
        return strings  # Too many, even if half of them are keys, and splitting would take gigabytes.
    marks = b"s".join(unescaped.split(b'"')[::2]).translate(None, b" \t\r\n")
    return sum(map(marks.count, (b",", b"[", b"{"))) - sum(map(marks.count, (b"[]", b"{}")))


def _count_marks(data: bytes | bytearray) -> int:
    """The commas and opening brackets, in strings too. `find` is far quicker than `count` over base64."""
    return sum(
        data.count(mark, start, start + _BLOCK_BYTES)
        for mark in b",[{"
        for start in range(0, len(data), _BLOCK_BYTES)
        if data.find(mark, start, start + _BLOCK_BYTES) >= 0
    )


def parse_json(data: bytes | bytearray) -> Json:
    """A JSON object within the limits. Raises `InvalidRequest`."""
    # The first count is quick and never too low, and is enough for a body that is mostly base64.
    if _count_marks(data) > MAX_JSON_VALUES and count_values(data) > MAX_JSON_VALUES:
        raise InvalidRequest(f"The body has more than {MAX_JSON_VALUES} values.")
    try:
        body = from_json(
            data.removeprefix(BOM_UTF8) if data.startswith(BOM_UTF8) else data, allow_inf_nan=False
        )
    except ValueError as error:
        if "recursion" in str(error):
            raise _too_deep() from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_JSON_DEPTH):
        if any(isinstance(outer, dict) and len(outer) > MAX_JSON_FIELDS for outer in level):
            raise InvalidRequest(f"An object in the body has more than {MAX_JSON_FIELDS} fields.")
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return body
    raise _too_deep()


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"The body is nested more than {MAX_JSON_DEPTH} levels deep.")


class Submission(NamedTuple):
    """What a request asks of the fleet: `copies` replies to each input."""

    model: str | None
    inputs: Sequence[str | list[Json]]
    options: Json
    """Arguments of `Client.submit`."""
    spellings: dict[str, str]
    """The caller's names for our fields, which errors use."""
    copies: int = 1
    stream: bool = False
    with_tokens: bool = False
    """A response that is not streamed needs each reply's tokens."""
    echoes: bool = False
    """The response repeats the inputs, so its renderer keeps them."""
    keeps_filtered: bool = False
    """A reply that a server's content filter ended is no error. See `view.keep_filtered`."""
    meter: Meter | None = None
    """Charges the replies to the caller's key, once the request is admitted."""


class RequestModel(BaseModel):
    """A body, or an object in one. Clients send an unset option as null, so a null counts as absent.

    Clients add fields with every release, so one that a model does not declare is no error. The body lists
    it in `dropped_options`, unless one of the class variables below says otherwise, or it is a wrong name
    for a field that decides the result.
    """

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")
    without_effect: ClassVar[Collection[str]] = ()
    """Fields that go unmentioned: they concern only the original service's storage, billing or speed."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Fields that would change what the result means, each with the reason. An empty one is let pass."""
    passed_on: ClassVar[Collection[str]] = ()
    """Fields that are used, and checked elsewhere."""

    def __hash__(self) -> int:
        """A model is never changed. Unless it has a hash, pydantic copies it for each use as a default."""
        return id(self)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given

    @classmethod
    def read(cls, body: Json) -> Self:
        """The body as this model. Raises `InvalidRequest`, also for an `unsupported` field at any depth."""
        try:
            model = cls.model_validate(body, context=Counter())
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None
        _ = model.dropped_options
        return model

    @classmethod
    def meanings(cls) -> dict[str, str]:
        """Each field's description, for the `query` of a `Route`."""
        return {name: str(field.description) for name, field in cls.model_fields.items()}

    @cached_property
    def dropped_options(self) -> list[str]:
        """The unknown fields at any depth, each once and without indexes, such as `tools.function.colour`."""
        names: dict[str, None] = {}
        for path in self._unknown(()):
            if len(names) < MAX_DROPPED_NAMES:
                names[".".join(step for step in path if isinstance(step, str))] = None
        return list(names)

    def refuse_unknown(self) -> None:
        """Raise `InvalidRequest` for an unknown field of this object itself, with the nearest known name."""
        for name, *inner in self._unknown(()):
            if not inner:
                advice = did_you_mean(str(name), {*self.passed_on, *type(self).model_fields})
                raise InvalidRequest(f"there is no such field{advice}", field=str(name))

    def _unknown(self, path: _Path) -> Iterator[_Path]:
        for name, value in (self.model_extra or {}).items():
            is_known = name in self.unsupported or name in self.without_effect or name in self.passed_on
            problem = self.unsupported.get(name) if is_known else self._misnaming(name)
            if value and problem:
                raise InvalidRequest(problem, field=".".join(map(str, (*path, name))))
            if not is_known:
                yield (*path, name[:_MAX_NAME_CHARS])
        for name, value in vars(self).items():
            if isinstance(value, RequestModel):
                yield from value._unknown((*path, name))
            elif isinstance(value, list):
                for index, item in enumerate(value):
                    if isinstance(item, RequestModel):
                        yield from item._unknown((*path, name, index))

    def _misnaming(self, name: str) -> str | None:
        """The advice for an unknown name that stands in for a decisive field, which is not given as well."""
        names = names_meant_by(name)
        taken = [it for it in names if it in type(self).model_fields]
        taken += [it for it in names if it in self.passed_on]
        if not taken:
            return next(filter(None, map(self.unsupported.get, names)), None)
        is_given = any(it in self.model_fields_set for it in taken)
        return None if is_given else f"there is no such field. Did you mean {taken[0]}?"


class Options(RequestModel):
    """The part of a body that takes our options by name.

    Those that a subclass does not declare go as they are to `Client.submit`, which checks them.
    """

    passed_on: ClassVar[Collection[str]] = OPTIONS
    unsupported: ClassVar[Mapping[str, str]] = {
        "tenant": "the API key says whose a request is",
        "input_is_ids": "give token ids as the prompt of /v1/completions",
        "lora_path": "adapters are not supported",
        "prompt_logprobs": "use echo with logprobs, on /v1/completions",
        **dict.fromkeys(_OTHERS_GRAMMARS, "use this API's own field for structured output"),
    }

    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Any = []
    priority: int | None = None
    deadline: float | None = None
    max_wait: float | None = None
    user: UserName = None
    metadata: Json = {}
    secrets: Secrets = Field({}, repr=False)
    conversation: ConversationName | None = None
    prompt_cache_key: ConversationName | None = None

    def options(self, input_field: str, **translated: tuple[str, Any]) -> tuple[Json, dict[str, str]]:
        """A submission's `options` and `spellings`.

        `translated` gives, by our name for an option, the API's name for it and its value, or `None`.
        """
        options, spellings = self._by_name(), {"input": input_field}
        for ours, (theirs, value) in translated.items():
            if ours not in options:
                spellings[ours] = theirs
            if value is not None and options.setdefault(ours, value) != value:
                raise given_twice(ours)
        return options, spellings

    def _by_name(self) -> Json:
        options = self.model_dump(
            include={"priority", "deadline", "max_wait", "user", "metadata"}, exclude_none=True
        )
        if self.secrets:
            options["secrets"] = self.secrets
        if conversation := self.conversation or self.prompt_cache_key:
            options["conversation"] = conversation
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        options["stop"] = [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops
        if self.seed is not None and self.seed != -1:
            options["seed"] = self.seed % 2**64
        options |= {name: value for name, value in (self.model_extra or {}).items() if name in self.passed_on}
        if not isinstance(options.get("plugins", []), list):
            raise InvalidRequest("give a list of the names of tools", field="plugins")
        if isinstance(biases := options.get("logit_bias"), list):  # TGI's form: a bias for each token id
            options["logit_bias"] = {token: bias for token, bias in enumerate(biases) if bias}
            if len(options["logit_bias"]) > MAX_JSON_FIELDS:
                raise InvalidRequest("too many of its values are not 0", field="logit_bias")
        return options


class _NamedSchema(RequestModel):
    """A JSON schema, with what OpenAI's clients say about it."""

    name: str = Field("", max_length=256)
    strict: bool | None = None
    value: Json | None = Field(None, alias="schema")


class GrammarFormat(RequestModel):
    """OpenAI's `response_format`, in llama.cpp's form too, and TGI's `grammar` in its old and new forms."""

    type: str
    value: Any = Field(None, validation_alias=AliasChoices("value", "schema"))
    json_schema: _NamedSchema = _NamedSchema()

    def grammar(self, field: str) -> Json | None:
        """Our `grammar` option. Errors name this object as `field`."""
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise InvalidRequest("give the pattern as a string", field=f"{field}.value")
            return {"type": "regex", "value": self.value}
        if self.type not in ("json", "json_object", "json_schema"):
            raise InvalidRequest("use text, json_object, json_schema, json or regex", field=f"{field}.type")
        schema, as_written = self.value, {}
        if isinstance(schema, str):
            try:
                schema = parse_json(schema.encode())
            except InvalidRequest:
                raise InvalidRequest("it is not a JSON schema", field=f"{field}.value") from None
        if self.type == "json_schema" or (schema is None and self.json_schema.value is not None):
            is_named = self.json_schema.model_fields_set
            wrapper = self.json_schema.model_dump(by_alias=True) if is_named else schema
            if not isinstance(wrapper, dict) or (schema := wrapper.get("schema")) is None:
                raise InvalidRequest("it needs a schema", field=f"{field}.json_schema")
            as_written = {"name": wrapper.get("name") or None, "strict": wrapper.get("strict")}
        return {"type": "json", "value": {"type": "object"} if schema is None else schema, **as_written}
