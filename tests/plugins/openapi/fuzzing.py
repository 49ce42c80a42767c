"""Damages an OpenAPI document at random, and checks what the reader makes of it.

The tests try a few hundred seeds. `python -m tests.plugins.openapi.fuzzing SECONDS` tries more, and also
reports a document that takes more than a second of CPU or 1 GiB of memory.
"""

import itertools
import json
import random
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from copy import deepcopy

import jsonschema
import yaml
from yarl import URL

from worker import ToolError
from worker.net.policy import origin_of
from worker.plugins.base import ToolSpec
from worker.plugins.documents import parse
from worker.plugins.openapi.discovery import LIMITS
from worker.plugins.openapi.operations import MAX_SCHEMA_CHARS, OperationReader, Rules
from worker.plugins.openapi.requests import build_request, methods_by_path
from worker.plugins.openapi.schemas import MissingDocument, References, SchemaNode
from worker.protocol.argument_check import ArgumentCheck

BASE = URL("https://a.test/docs/api.json")
MAX_CPU_SECONDS = 1.0
MAX_MEMORY_BYTES = 2**30

_ITEM = {"$ref": "#/components/schemas/Item"}
DOCUMENT = {
    "openapi": "3.0.3",
    "servers": [{"url": "//{h}:{p}/v1", "variables": {"h": {"default": "b.test"}, "p": {"default": 81}}}],
    "paths": {
        "/items/{id}": {
            "parameters": [{"in": "path", "name": "id", "schema": {"type": "string", "format": "uuid"}}],
            "get": {
                "operationId": "get",
                "summary": "One item",
                "parameters": [
                    {"in": "query", "name": "q", "style": "deepObject", "explode": True, "schema": _ITEM},
                    {"in": "query", "name": "f", "content": {"application/json": {"schema": _ITEM}}},
                    {"in": "header", "name": "X-Trace", "required": True, "description": "A trace"},
                ],
            },
            "put": {"requestBody": {"required": True, "content": {"application/json": {"schema": _ITEM}}}},
        },
        "/items?mode=new": {
            "post": {
                "servers": [{"url": "/v2"}],
                "requestBody": {"content": {"application/x-www-form-urlencoded": {"schema": _ITEM}}},
            }
        },
    },
    "components": {
        "schemas": {
            "Item": {
                "type": "object",
                "required": ["name"],
                "additionalProperties": False,
                "allOf": [{"properties": {"id": {"readOnly": True}}}],
                "properties": {
                    "name": {"type": "string", "pattern": "^a+$", "maxLength": 9, "nullable": True},
                    "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "multipleOf": 0.5},
                    "kind": {"oneOf": [{"enum": ["a", 1]}, {"const": {"a": [1]}}], "default": "a"},
                    "parts": {"type": "array", "items": _ITEM, "minItems": 1},
                },
            }
        }
    },
}

_POINTERS = ["#", "#/", "#/paths", "#/servers/0", "#/servers/\u0663", "#/%ff", "other.json#/a"]
_PATHS = ["{", "{}", "{id}", "{a}{a}", "/", "/..", "/%", "/{id}/{", "/?", "/?{id}", "/#", "\\", "-"]
_URLS = ["//", "//[", "//[::1", "//:", "//a:b@", "http://", "http://:80", "http://a:99999", "mailto:a", "a:b"]
_HOSTS = ["http://xn--", "http://a b", "http://ü.test/ü", "http://\u2100"]
_CHARACTERS = ["", " ", "\0", "\r\n", "\x85", "\ud800", "\U0001f642", "(", "(?<=a)b", "a{99999}", "<<"]
_WORDS = ["path", "query", "header", "cookie", "object", "array", "*/*", "application/json", "Host", "body"]
_TEXTS = [*_POINTERS, *_PATHS, *_URLS, *_HOSTS, *_CHARACTERS, *_WORDS]
_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2**63,
    10**400,
    0.1,
    1e308,
    5e-324,
    [],
    [[]],
    [{}],
    {},
    {"$ref": "#"},
    _ITEM,
]
_SYNTAX = [
    "&a ",
    "*a ",
    "<<: *a\n",
    "? ",
    ": ",
    "- ",
    "[",
    "]",
    "{",
    "}",
    '"',
    "'",
    "\t",
    "\n",
    "---\n",
    "!a ",
    "|\n",
]
_SYNTAX += ["1e999", "\\u0000", "%YAML 1.1\n", "%TAG !@! b\n", "&@ a, ", "\ufeff", "#", ","]


def damaged_text(dice):
    """The document with a few values and keys changed, as JSON or YAML, and perhaps with bad syntax."""
    document = json.loads(json.dumps(DOCUMENT))
    for _ in range(dice.randint(1, 5)):
        _damage(document, dice)
    text = json.dumps(document)
    if dice.random() < 0.2:
        with suppress(UnicodeError):
            text = yaml.dump(document, Dumper=yaml.CSafeDumper)
    for _ in range(dice.choice([0, 0, 0, 0, 1, 3])):
        place = dice.randrange(len(text) + 1)
        piece, count = dice.choice(_SYNTAX), dice.choices([1, 50_000], [20, 1])[0]
        inserted = "".join(piece.replace("@", f"{number:x}") for number in range(count))
        if piece.startswith("%"):  # A directive comes before the document.
            place, inserted = 0, inserted + "---\n"
        text = text[:place] + inserted + text[place + dice.choice([0, 1, 20]) :]
    return text[: LIMITS.bytes]


def _damage(document, dice):
    places = list(itertools.islice(_places(document), 1000))
    holder, key = dice.choice(places)
    other_holder, other_key = dice.choice(places)
    kind = dice.choice(["junk", "junk", "graft", "rename", "repeat"])
    if kind == "junk":
        holder[key] = _junk(dice)
    elif kind == "graft":
        holder[key] = deepcopy(other_holder[other_key])
    elif kind == "rename" and isinstance(holder, dict):
        holder[dice.choice([str(other_key), dice.choice(_TEXTS), key + dice.choice(_TEXTS)])] = holder.pop(
            key
        )
    elif kind == "repeat":
        # As many copies as a document may hold, now and then.
        count = dice.choices([2, 40, 500_000], [10, 10, 1])[0]
        count = min(count, 200_000 // (len(json.dumps(holder[key])) + len(str(key)) + 8))
        if isinstance(holder, dict):
            holder |= {f"{key}{number}": holder[key] for number in range(count)}
        else:
            holder += [holder[key]] * count


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in itertools.islice(keys, 8):
        yield value, key
        yield from _places(value[key])


def _junk(dice):
    if dice.random() < 0.4:
        return deepcopy(dice.choice(_VALUES))
    return dice.choice(_TEXTS) * dice.choice([1] * 18 + [300, 20_000])


def check(text, dice):
    """Read a document, and call each of its tools with junk. Returns how far that got.

    Nothing but `ToolError` may be raised, a tool's schema is valid and of bounded size, and no argument
    sends a request to another server.
    """
    try:
        node = SchemaNode(parse(text), BASE)
        reader = OperationReader(node, References({BASE: node}, LIMITS.effort), Rules(patterns=False))
        operations = list(itertools.islice(reader.operations(), LIMITS.operations))
    except (ToolError, MissingDocument):
        return "refused"
    for operation in dice.sample(operations, min(len(operations), 2)):
        spec = ToolSpec(**dict(operation.definition))
        assert len(json.dumps(spec.parameters, ensure_ascii=False, allow_nan=False)) < 8 * MAX_SCHEMA_CHARS
        jsonschema.Draft202012Validator.check_schema(spec.parameters)
        arguments = {
            name: dice.choice(["a", "a", 1, [1], {"a": 1}, _junk(dice)]) for name in operation.parameters
        }
        # A model's arguments arrive as JSON that is valid Unicode.
        arguments = json.loads(json.dumps(arguments, ensure_ascii=False).encode(errors="replace"))
        ArgumentCheck(spec.parameters).problem(arguments)
        with suppress(ToolError):
            url = build_request(operation, arguments, methods_by_path(node)).url
            # A request without a host is never sent.
            assert not url.host or origin_of(url) == origin_of(operation.server)
    return "read" if operations else "no tools"


def try_seed(seed):
    dice = random.Random(seed)
    return check(damaged_text(dice), dice)


def fuzz(seconds, first_seed=0):
    """Returns whether nothing was found. Each kind of failure is printed once, with its seed."""
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    outcomes, failures, slowest, end = Counter(), set(), 0, time.monotonic() + seconds
    for seed in itertools.count(first_seed):
        if time.monotonic() > end:
            break
        signal.alarm(60)  # ends the process, even inside native code
        dice = random.Random(seed)
        text, began = damaged_text(dice), time.process_time()
        try:
            outcomes[check(text, dice)] += 1
            slowest = max(slowest, spent := time.process_time() - began)
            assert spent < MAX_CPU_SECONDS, f"{spent:.1f} s for {len(text)} characters"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := (type(error).__name__, place.filename, place.lineno)) not in failures:
                failures.add(kind)
                print(f"seed {seed}: {kind}: {str(error)[:200]!r}", flush=True)
    print(f"{dict(outcomes)}, the slowest in {slowest:.2f} s, {len(failures)} kinds of failure")
    return not failures


if __name__ == "__main__":
    sys.exit(not fuzz(*map(int, sys.argv[1:])))
