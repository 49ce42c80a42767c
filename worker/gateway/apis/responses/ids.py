"""The ids of responses and of their items. Each names its reply, so nothing has to be indexed. No I/O."""

import re

_ID = re.compile(r"(resp|msg|rs|fc|fco|mcp)_([0-9a-f]{12})([0-9a-f]{32})(?:_([\w-]{1,64}))?", re.ASCII)


def response_id(reply_id: str) -> str:
    return f"resp_{reply_id.replace('-', '')}"


def item_id(prefix: str, reply_id: str, name: object) -> str:
    """The id of the item that has this name within its reply."""
    return f"{prefix}_{reply_id.replace('-', '')}_{name}"


def reply_of_response(public_id: str) -> str | None:
    found = _ID.fullmatch(public_id)
    return f"{found[2]}-{found[3]}" if found and found[1] == "resp" and not found[4] else None


def reply_of_item(public_id: str) -> str | None:
    found = _ID.fullmatch(public_id)
    return f"{found[2]}-{found[3]}" if found and found[4] else None


def name_of_item(public_id: str) -> str:
    """An item's name within its reply. For an item from elsewhere, that is its whole id."""
    found = _ID.fullmatch(public_id)
    return (found and found[4]) or public_id
