"""The ids of responses and of their items. Each names its reply, so nothing has to be indexed. No I/O."""

import re

_ID = re.compile(r"(resp|msg|rs|fc|fco|mcp|mcpr)_([0-9a-f]{12})([0-9a-f]{32})(?:_([\w-]{1,64}))?", re.ASCII)
_SEGMENT = re.compile(r"[1-9][0-9]{0,5}")


def response_id(reply_id: str, segment: int = 0) -> str:
    """The id of the response for the part of a reply that follows so many pauses."""
    return item_id("resp", reply_id, segment) if segment else f"resp_{reply_id.replace('-', '')}"


def item_id(prefix: str, reply_id: str, name: object) -> str:
    """The id of the item that has this name within its reply."""
    return f"{prefix}_{reply_id.replace('-', '')}_{name}"


def reply_of_response(public_id: str) -> str | None:
    found = _ID.fullmatch(public_id)
    if found and found[1] == "resp" and (not found[4] or _SEGMENT.fullmatch(found[4])):
        return f"{found[2]}-{found[3]}"
    return None


def segment_of_response(public_id: str) -> int:
    """The segment that a valid response's id names."""
    return int(public_id.removeprefix("resp_").partition("_")[2] or 0)


def reply_of_item(public_id: str) -> str | None:
    found = _ID.fullmatch(public_id)
    return f"{found[2]}-{found[3]}" if found and found[4] and found[1] != "resp" else None


def name_of_item(public_id: str) -> str:
    """An item's name within its reply. For an item from elsewhere, that is its whole id."""
    found = _ID.fullmatch(public_id)
    return (found and found[4]) or public_id
