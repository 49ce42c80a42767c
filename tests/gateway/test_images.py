"""Images and files over HTTP: what is stored, what is fetched, and what is refused."""

import asyncio
import io
import json
import re
from types import SimpleNamespace

import pytest
from aiohttp import web

from harness.pictures import data_url, image_part, image_url, looks, noise, picture
from harness.waiting import soon
from tests.gateway.rig import CHAT
from worker.errors import InvalidRequest
from worker.net.server import serve_http
from worker.protocol import MAX_PART_BYTES, ImagePart, Message, ToolCall, ToolResultResponse
from worker.protocol.attachments import MAX_ATTACHMENTS

CHATS = "/v1/chat/completions"
CAT = picture()
LOOPBACK = {"allow_image_network": ["127.0.0.1"]}


def asking(*parts, role="user"):
    return CHAT | {"messages": [{"role": role, "content": [{"type": "text", "text": "What?"}, *parts]}]}


@pytest.fixture
async def sighted(rig):
    rig.worker = await rig.new_worker(media=["image", "file"])
    return rig


@pytest.fixture
async def site():
    """A web server on loopback. `asked` has the path of every request."""

    async def handle(request):
        site.asked.append(request.path)
        match request.path.rpartition("/")[2]:
            case "cat":
                return web.Response(body=picture("JPEG", orientation=6), content_type="text/plain")
            case "page":
                return web.Response(text="<html>", content_type="image/png")
            case "huge":
                return web.Response(body=io.BytesIO(CAT + bytes(MAX_PART_BYTES)))
            case "moved":
                raise web.HTTPFound(request.query["to"])
            case "slow":
                await asyncio.Event().wait()
        raise web.HTTPNotFound

    site, routes = SimpleNamespace(asked=[]), web.Application()
    routes.router.add_get("/{path:.*}", handle)
    async with serve_http(routes, "127.0.0.1", 0, handler_cancellation=True) as port:
        site.url = f"http://127.0.0.1:{port}"
        yield site


async def refusal(rig, body, status=400):
    answer = await rig.ask("POST", CHATS, data=io.BytesIO(json.dumps(body).encode()))
    assert answer.status == status, answer.text
    assert not await rig.open_jobs()
    return answer.json["error"]["param"], answer.json["error"]["message"]


async def test_a_job_has_its_images_and_files_in_order(sighted):
    low = {"type": "image_url", "image_url": {"url": data_url(CAT, "image/jpeg"), "detail": "low"}}
    pdf = {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(b"%PDF-1", "application/pdf")}}
    answer, request = await sighted.answered(CHATS, asking(low, pdf, {"type": "text", "text": "Say."}), "Ok")
    [message] = request.input
    first, cat, document, last = message.parts
    assert (answer.status, message.content, first.text, last.text) == (200, "What?\nSay.", "What?", "Say.")
    assert (cat.read(), cat.media_type, cat.detail) == (CAT, "image/png", "low")
    assert (document.read(), document.filename) == (b"%PDF-1", "a.pdf")


async def test_what_no_worker_takes_is_refused_by_name(rig):
    assert await refusal(rig, asking(image_url(data_url(CAT)))) == (
        "messages",
        "messages: no worker of this model takes images",
    )
    await rig.new_worker(media=["image"])
    assert (
        "takes files" in (await refusal(rig, asking({"type": "file", "file": {"file_data": "JVBERi0x"}})))[1]
    )


async def test_a_bad_part_is_named_and_nothing_is_stored(sighted):
    good = image_url(data_url(CAT))
    for parts, field in [
        ([good, image_url(data_url(b"Hello"))], "messages.0.content.2.image_url"),
        ([{"type": "image_url", "image_url": {"url": 7}}], "messages.0.content.1.image_url"),
        ([{"type": "image_url"}], "messages.0.content.1"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "messages.0.content.1.file.file_id"),
        ([good] * (MAX_ATTACHMENTS + 1), f"messages.0.content.{MAX_ATTACHMENTS + 1}.image_url"),
    ]:
        assert (await refusal(sighted, asking(*parts)))[0] == field


async def test_photos_may_exceed_the_limit_for_text_and_are_stored_once_for_all_copies(sighted):
    photos = [noise(4 * 2**20, seed) for seed in range(2)]
    body = json.dumps(asking(*(image_url(data_url(photo)) for photo in photos)) | {"n": 3}).encode()
    _, job = await sighted.begin(CHATS, None, data=io.BytesIO(body))
    assert [part.read() for part in job.request.input[0].media] == photos
    stored = sum(sighted.redis.call("MEMORY USAGE", key) for key in sighted.redis.call("KEYS", "*"))
    assert len(body) < stored < 1.3 * len(body)


async def test_an_idempotency_key_tells_images_apart(sighted):
    bodies = [asking(image_url(data_url(it))) for it in (CAT, CAT, picture(size=(8, 8)))]
    answers = [
        await sighted.ask("POST", "/v1/replies", it, headers={"Idempotency-Key": "k"}) for it in bodies
    ]
    assert (answers[1].json["id"], answers[2].status) == (answers[0].json["id"], 409)


async def test_text_cannot_use_the_room_for_images_and_a_set_limit_counts_them(sighted):
    text = {"type": "text", "text": "a" * 5 * 2**20}
    assert "besides any images" in (await refusal(sighted, asking(text, image_url(data_url(CAT))), 413))[1]
    await sighted.new_gateway(max_body=1000)
    await refusal(sighted, asking(image_url(data_url(noise(1000)))), 413)


async def test_a_reader_of_events_gets_a_tools_images(sighted):
    reply = (await sighted.ask("POST", "/v1/replies", CHAT)).json
    job = await sighted.claim()
    await job.send(ToolResultResponse, call_id="a", content="A cat.", images=(ImagePart(**image_part(CAT)),))
    await job.end()
    result, _ = (await sighted.ask("GET", reply["events_url"])).events
    assert result["images"] == [image_part(CAT)]


async def test_an_allowed_url_is_fetched_and_only_its_bytes_are_stored(sighted, site):
    await sighted.new_gateway(allow_image_url=[f"{site.url}/ok"], **LOOPBACK)
    link = image_url(f"{site.url}/ok/moved?to=/ok/cat")
    _, request = await sighted.answered(CHATS, asking(link), "Ok")
    assert looks(request.input[0].media[0].read()) == ((32, 16), "red", "blue")
    assert "127.0.0.1" not in request.model_dump_json()


@pytest.mark.parametrize(
    ("prefix", "networks", "words"),
    [
        (None, LOOPBACK, "does not fetch that URL"),
        ("/other", LOOPBACK, "does not fetch that URL"),
        ("/", {}, "address is private"),
        ("*", {}, "address is private"),
    ],
)
async def test_a_url_that_is_not_allowed_gets_no_request(sighted, site, prefix, networks, words):
    allowed = {None: [], "*": ["*"]}.get(prefix, [f"{site.url}{prefix}"])
    await sighted.new_gateway(allow_image_url=allowed, **networks)
    field, message = await refusal(sighted, asking(image_url(f"{site.url}/ok/cat")))
    assert (field, site.asked) == ("messages.0.content.1.image_url", [])
    assert words in message


async def test_a_fetch_that_fails_says_why(sighted, site):
    await sighted.new_gateway(allow_image_url=[f"{site.url}/ok"], **LOOPBACK)
    for path, words in [
        ("missing", "HTTP 404"),
        ("page", "not an image"),
        ("huge", "larger than 24 MiB"),
        ("moved?to=/secret/cat", "not allowed"),
    ]:
        assert words in (await refusal(sighted, asking(image_url(f"{site.url}/ok/{path}"))))[1]
    assert "/secret/cat" not in site.asked
    await sighted.new_gateway(allow_image_url=[site.url], fetch_timeout=0.05, **LOOPBACK)
    assert "did not arrive" in (await refusal(sighted, asking(image_url(f"{site.url}/slow"))))[1]


async def test_the_client_checks_images_too_and_fetches_none(sighted, site):
    sideways = Message(role="user", parts=[image_part(picture("JPEG", orientation=6))])
    await sighted.client.submit([sideways], model=CHAT["model"])
    [image] = (await sighted.claim()).request.input[0].media
    assert (image.media_type, looks(image.read())) == ("image/jpeg", ((32, 16), "red", "blue"))
    for part, field in [(image_part(b"Hello"), "data"), (image_url(f"{site.url}/cat"), "image_url")]:
        with pytest.raises(InvalidRequest, match=rf"^input.0.parts.0.{field}: "):
            await sighted.client.submit([{"role": "user", "parts": [part]}], model=CHAT["model"])
    assert site.asked == []


async def test_python_and_http_accept_each_others_saved_messages(sighted):
    calls = [
        ToolCall(id="a", name="look", arguments={"at": 1}, server_data={"signature": "s"}),
        ToolCall(id="b", name="look", raw_arguments="{at"),
    ]
    chat = [
        Message(role="system", content="Be brief."),
        Message(role="user", parts=[{"type": "text", "text": "What?"}, image_part(CAT)]),
        Message(role="assistant", content="", tool_calls=calls, reasoning="Hm.", server_data={"id": 1}),
        Message(role="tool", content="A cat.", tool_call_id="a"),
        Message(role="tool", parts=[image_part(CAT)], tool_call_id="b"),
    ]
    from_python = [message.model_dump(exclude_defaults=True) for message in chat]
    functions = [{"name": "look", "arguments": text} for text in ('{"at": 1}', "{at")]
    from_http = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        asking(image_url(data_url(CAT)))["messages"][0],
        {
            "role": "assistant",
            **dict.fromkeys(["content", "refusal", "audio", "function_call"]),
            "annotations": [],
            "reasoning_content": "Hm.",
            "server_data": {"id": 1},
            "tool_calls": [
                {"id": "a", "type": "function", "function": functions[0], "server_data": {"signature": "s"}},
                {"id": "b", "type": "function", "function": functions[1], "index": 1},
            ],
        },
        {"role": "tool", "content": "A cat.", "tool_call_id": "a"},
        {"role": "tool", "content": [image_url(data_url(CAT))], "tool_call_id": "b"},
    ]
    for saved in (from_python, [message.model_dump() for message in chat], from_http):
        answer, request = await sighted.answered(CHATS, CHAT | {"messages": saved}, "Ok")
        assert (request.input, answer.json.get("dropped_options", [])) == (chat, [])
        await soon(sighted.client.submit(saved, model=CHAT["model"]))
        assert (await sighted.claim()).request.input == chat
    with pytest.raises(InvalidRequest, match=r"input\.0\.tool_cals"):
        await sighted.client.submit([{"role": "user", "content": "", "tool_cals": []}], model=CHAT["model"])


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
async def test_the_other_apis_fetch_and_check_images_alike(sighted, site, route):
    def body(url):
        if route == "/v1/responses":
            return {
                "model": CHAT["model"],
                "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}],
            }
        content = [{"type": "image", "source": {"type": "url", "url": url}}]
        return CHAT | {"max_tokens": 8, "messages": [{"role": "user", "content": content}]}

    await sighted.new_gateway(allow_image_url=[site.url], **LOOPBACK)
    refused = await sighted.ask("POST", route, body(f"{site.url}/page"))
    assert refused.status == 400
    assert re.match(r"\w+\.0\.content\.0\..*not an image", refused.json["error"]["message"])
    _, request = await sighted.answered(route, body(f"{site.url}/cat"), "Ok")
    assert looks(request.input[0].media[0].read()) == ((32, 16), "red", "blue")
