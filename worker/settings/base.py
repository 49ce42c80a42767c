"""What every group of settings shares: its base class, and values as people write them."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


class Group(BaseModel):
    """Settings that belong together. The `title` in the class line names their panel in `--help`.

    Each field is a flag, an environment variable and a TOML key, and its docstring is its help.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @classmethod
    def groups(cls) -> list[type["Group"]]:
        """The groups that declare this class's fields: itself, or its bases."""
        return [base for base in cls.__mro__ if Group in base.__bases__]


def _lines(value: Any) -> Any:
    if isinstance(value, str):
        return json.loads(value) if value.startswith(("[", "{")) else value.splitlines()
    return value


def _items(value: Any) -> Any:
    if isinstance(value, str) and not value.startswith("["):
        return [item.strip() for item in re.split("[,\n]", value) if item.strip()]
    return _lines(value)


def _pairs(value: Any) -> Any:
    value = _lines(value)
    if isinstance(value, dict):
        return {name: str(item).lower() if isinstance(item, bool) else item for name, item in value.items()}
    if not isinstance(value, list):
        return value
    pairs = [re.fullmatch(r"\s*([^\s:=]+)\s*[:=]\s*(.*?)\s*", str(item)) for item in value if item]
    if not all(pairs):
        raise ValueError("write NAME=VALUE")
    return {pair[1]: pair[2] for pair in pairs if pair}


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (size := _SIZE.fullmatch(value)) is None:
        raise ValueError("write a size such as 512MB or 2GiB")
    number, prefix, is_binary = size.groups("")
    exponent = ("", "k", "m", "g", "t").index(prefix.lower())
    return int(float(number) * (1024 if is_binary else 1000) ** exponent)


def _json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Items = Annotated[list[str], BeforeValidator(_items)]
"""A repeatable flag. In the environment, a JSON list or values between commas."""
Pairs = Annotated[dict[str, str], BeforeValidator(_pairs)]
"""A repeatable flag of `NAME=VALUE` or `NAME: VALUE`, a TOML table, or a JSON object."""
Bytes = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=365 * 86400)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
AnyCase = BeforeValidator(_lower)
FromJson = BeforeValidator(_json)
