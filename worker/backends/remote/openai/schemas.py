"""Rewrites tools' schemas for a server that drops every keyword but the simplest. No I/O."""

import json
from typing import Any

from worker.backends.remote.values import Json, section

MAX_INLINED_BYTES = 2**18
MAX_DEPTH = 32


class SchemaFlattener:
    """Replaces `$ref`, `allOf`, `oneOf` and `const` in the schemas of one request.

    Inlining can multiply a schema's size, so past a limit for the request, references stay as they are. So
    does one that leads back to itself. The worker checks a call against the original schema in any case.
    """

    def __init__(self) -> None:
        self._bytes_left = MAX_INLINED_BYTES

    def flatten(self, schema: Json) -> Json:
        targets = {
            f"#/{place}/{name}": (target, len(json.dumps(target)))
            for place in ("$defs", "definitions")
            for name, target in section(schema, place).items()
        }
        flat: Json = self._flat(schema, targets, (), 0)
        return flat

    def _flat(self, schema: Any, targets: Json, inside: tuple[str, ...], depth: int) -> Any:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return schema

        def flat(inner: Any, *references: str) -> Any:
            return self._flat(inner, targets, inside + references, depth + 1)

        own, parts = dict(schema), []
        reference = str(own.get("$ref"))
        if reference in targets and reference not in inside and targets[reference][1] <= self._bytes_left:
            self._bytes_left -= targets[reference][1]
            parts.append(flat(targets[own.pop("$ref")][0], reference))
        if isinstance(own.get("allOf"), list):
            parts += map(flat, own.pop("allOf"))
        if isinstance(choices := own.pop("oneOf", None) or own.get("anyOf"), list):
            own["anyOf"] = [flat(choice) for choice in choices]
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if "items" in own:
            own["items"] = flat(own["items"])
        if properties := section(own, "properties"):
            own["properties"] = {name: flat(inner) for name, inner in properties.items()}
        return _all_of([part for part in (*parts, own) if isinstance(part, dict)])


def _all_of(parts: list[Json]) -> Json:
    whole = {name: value for part in parts for name, value in part.items()}
    if "properties" in whole:
        whole["properties"] = {name: it for part in parts for name, it in section(part, "properties").items()}
    if "required" in whole:
        lists = [part["required"] for part in parts if isinstance(part.get("required"), list)]
        whole["required"] = list(dict.fromkeys(str(name) for names in lists for name in names))
    return whole
