"""Reads values out of a server's JSON, which can hold anything."""

import math
import re
from typing import Any

from worker.errors import BackendError

Json = dict[str, Any]


def malformed() -> BackendError:
    return BackendError("The model server sent an event that is not in the format of its API.")


def string(value: object) -> str:
    """The value, which has to be a string. Raises `BackendError`."""
    if not isinstance(value, str):
        raise malformed()
    return value


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**64 else None


def token_id(value: object) -> int:
    """The value if it can be a token's id, and otherwise -1."""
    return value if type(value) is int and 0 <= value < 2**31 else -1


def finite(value: object) -> float | None:
    if type(value) is float:
        return value if math.isfinite(value) else None
    return float(value) if type(value) is int and abs(value) < 2**64 else None


def section(document: Json, name: str) -> Json:
    """The object under `name`, or an empty one."""
    return document[name] if isinstance(document.get(name), dict) else {}


def models_in(listing: Json) -> list[Json]:
    """The entries of an answer from `/v1/models`."""
    entries = listing["data"] if isinstance(listing.get("data"), list) else []
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]


def version_in(document: Json) -> tuple[int, ...]:
    """The numbers of the document's `version`. Empty if it names none."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(document.get("version")))[:3]))
