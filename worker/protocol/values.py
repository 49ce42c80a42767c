"""The checked values that requests and events are made of."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
)
from pydantic_core import from_json, to_json


def _readable_back(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Refuses lone surrogates, and nesting too deep to be read back inside a request."""
    from_json(to_json([[[[[[value]]]]]]))
    return value


JsonObject = Annotated[dict[str, JsonValue], AfterValidator(_readable_back)]

MAX_INT32 = 2**31 - 1
# Any length constraint makes pydantic refuse lone surrogates, which no tokenizer or store accepts.
Text = Annotated[str, Field(max_length=2**24)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, le=MAX_INT32)]


class StoredModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def storable(text: str) -> str:
    """Text from outside can hold half of a surrogate pair, which no event may."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
