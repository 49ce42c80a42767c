"""`/openapi.json` is valid, has every route, and describes what the gateway really takes and gives."""

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from tests.gateway.rig import CHAT, MODEL, key
from worker.gateway import openapi
from worker.gateway.bodies import OPTIONS
from worker.gateway.server import ROUTES
from worker.protocol import ReasoningResponse, ToolCall

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
FLAT_TOOL = {"type": "function", **TOOL["function"]}
FULL_CHAT = CHAT | {"tools": [TOOL], "temperature": 0.5, "logprobs": True, "stop": "END", "verbosity": "low"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
MESSAGE = CHAT | {"max_tokens": 5, "system": "Be brief.", "tools": [{"name": "f", "input_schema": {}}]}
PROMPT = {"inputs": "Once", "parameters": {"details": True, "top_n_tokens": 1, "top_k": 3}}


@pytest.fixture(scope="module")
def document():
    return openapi.document(ROUTES)


def faults(document, schema, value):
    validator = Draft202012Validator(schema | {"components": document["components"]})
    return [error.message for error in validator.iter_errors(value)]


def undescribed(document, schema, value):
    """The fields of an object that its schema does not name."""
    if "$ref" not in schema:
        return set()
    return value.keys() - document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]


def check(document, method, path, answer):
    responses = document["paths"][path][method]["responses"]
    content = responses[str(answer.status) if answer.status < 400 else "default"]["content"]
    media_type = answer.headers["Content-Type"].partition(";")[0]
    values = [answer.json] if media_type == "application/json" else answer.events
    assert values
    for value in values:
        if value != "[DONE]":
            assert not faults(document, content[media_type]["schema"], value)
            if path != "/v1/responses":  # Its shapes leave the lesser fields to the standard.
                assert not undescribed(document, content[media_type]["schema"], value)


async def test_it_needs_no_key_and_is_valid(rig, document):
    await rig.new_gateway(keys=[key("acme")])
    served = (await rig.ask("GET", "/openapi.json")).json
    assert served == document
    OpenAPIV31SpecValidator(served).validate()


async def test_it_has_every_route_and_says_which_need_a_key(rig, document):
    described = {(path, method.upper()) for path, methods in document["paths"].items() for method in methods}
    assert described == {(openapi.plain_path(path), method) for path in ROUTES for method in ROUTES[path]}
    await rig.new_gateway(keys=[key("acme")])
    for path, method in described:
        answer = await rig.ask(method, path.replace("{", "").replace("}", ""), {})
        assert (answer.status == 401) == bool(document["paths"][path][method.lower()]["security"]), path


def test_every_route_that_takes_a_body_has_its_model(document):
    for path, methods in document["paths"].items():
        can_succeed = methods.get("post", {}).get("responses", {}).keys() - {"default"}
        if can_succeed and not path.endswith("/cancel"):
            assert "$ref" in methods["post"]["requestBody"]["content"]["application/json"]["schema"], path


def test_a_body_has_the_workers_options_with_their_bounds(document):
    chat = {"$ref": "#/components/schemas/ChatBody"}
    assert not undescribed(document, chat, dict.fromkeys(OPTIONS))
    assert faults(document, chat, CHAT | {"top_p": 2})
    assert faults(document, chat, {"model": MODEL})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", FULL_CHAT),
        ("/v1/chat/completions", FULL_CHAT | STREAM),
        ("/v1/completions", {"prompt": "Once", "logprobs": 1}),
        ("/v1/completions", {"prompt": ["Once"]} | STREAM),
        ("/v1/responses", {"input": "Hi", "text": {"format": {"type": "json_object"}}}),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": "Hi"}], "tools": [FLAT_TOOL], "stream": True},
        ),
        ("/v1/messages", MESSAGE),
        ("/v1/messages", MESSAGE | {"stream": True}),
        ("/v1/messages/count_tokens", CHAT),
        ("/", PROMPT),
        ("/generate", PROMPT),
        ("/generate_stream", PROMPT),
    ],
)
async def test_bodies_responses_and_errors_fit_their_schemas(rig, document, path, body):
    described = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert not faults(document, described, body)
    asking, script = await rig.begin(path, body)
    await script.send(ReasoningResponse, text="Hm.")
    await script.say("Yes")
    await script.end(*("tool_calls", [ToolCall(id="c", name="f")]) if "tools" in body else ())
    check(document, "post", path, await asking)
    check(document, "post", path, await rig.ask("POST", path, {}))


async def test_replies_and_models_fit_their_schemas(rig, document):
    asking, script = await rig.begin("/v1/replies", CHAT)
    check(document, "post", "/v1/replies", await asking)

    async def ask(method, path):
        check(document, method, path, await rig.ask(method.upper(), path.format(id=script.id, name=MODEL)))

    await script.say("Yes")
    await ask("get", "/v1/replies/{id}")
    await script.end("tool_calls", [ToolCall(id="c", name="f")])
    for path in (
        "/v1/replies/{id}/events",
        "/v1/replies/{id}",
        "/v1/finished",
        "/v1/models",
        "/v1/models/{name}",
    ):
        await ask("get", path)
    await ask("post", "/v1/replies/{id}/cancel")
    await ask("delete", "/v1/replies/{id}")
