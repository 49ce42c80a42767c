"""The checked values that requests and events are made of, and what is declared about their fields."""

import enum
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue
from pydantic_core import from_json, to_json


def _readable_back(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Refuses lone surrogates, and nesting too deep to be read back inside a request."""
    from_json(to_json([[[[[[value]]]]]]))
    return value


MAX_INT32 = 2**31 - 1

JsonObject = Annotated[dict[str, JsonValue], AfterValidator(_readable_back)]
# Any length constraint makes pydantic refuse lone surrogates, which no tokenizer or store accepts.
Text = Annotated[str, Field(max_length=2**24)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, le=MAX_INT32)]


class StoredModel(BaseModel):
    """The base of everything in a request: immutable, and with no field that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Trait(enum.Flag):
    """What sets a field apart. An option with no trait gets the careful treatment: only an operator's key
    may set it, and a backend that lacks it refuses the job."""

    NONE = 0
    OPEN = enum.auto()
    """Any key may set it."""
    HINT = enum.auto()
    """A backend that lacks it answers anyway, and the final event names it in `dropped_options`."""
    SAMPLING = enum.auto()
    """It has no effect on greedy decoding."""
    UNIVERSAL = enum.auto()
    """It works on every backend, so none has to declare it."""
    TEMPLATE = enum.auto()
    """It is for the chat template: the worker's own if it writes the prompt, and else the server's."""
    ADDED = enum.auto()
    """The first release of format `cw1` lacks it, so a job that uses it needs a later worker."""


@dataclass(frozen=True)
class Declaration:
    """All that the rest of the code needs to know about one field."""

    traits: Trait = Trait.NONE
    neutral: tuple[object, ...] = ()
    """The values that turn the option off."""
    example: object = None
    """A value that any backend with this option must take. The backend contract sends it."""


def declare(
    default: Any, traits: Trait, *, neutral: tuple[object, ...] = (), example: object = None, **limits: Any
) -> Any:
    """A pydantic field that carries its `Declaration`. `limits` are arguments of `Field`.

    An added field is in no `repr`, and in a dump only when it is used, so that both stay as they were.
    """
    if Trait.ADDED in traits:
        limits |= {"exclude_if": lambda value: value == default, "repr": False}
    field = Field(default, **limits)
    field.metadata.append(Declaration(traits, neutral, example))
    return field


def declarations(*models: type[BaseModel]) -> dict[str, Declaration]:
    """The declaration of each field of these models, by its name."""
    return {
        name: next((item for item in field.metadata if isinstance(item, Declaration)), Declaration())
        for model in models
        for name, field in model.model_fields.items()
    }


def fields_with(trait: Trait, *models: type[BaseModel]) -> frozenset[str]:
    return frozenset(name for name, declared in declarations(*models).items() if trait in declared.traits)


def storable(text: str) -> str:
    """The text with any half of a surrogate pair replaced, since no event may hold one."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
