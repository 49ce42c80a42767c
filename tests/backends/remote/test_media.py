"""How images and files reach model servers, and how a worker learns that its server takes them."""

from functools import partial

import pytest

from harness.openai_server import OpenAiServer
from harness.pictures import data_url, encoded, image_part, noise, picture
from harness.tgi_server import Cut, TgiServer, says
from tests.backends.helpers import collect, connect
from tests.backends.remote.openai.serving import serving
from tests.support.replies import answer, request
from worker.backends.remote.openai.media import stated_media
from worker.errors import ConfigError, MediaRefused
from worker.interface import IMAGE_MARK
from worker.protocol import Message, ToolCall

CAT, DOG = picture(), picture(size=(8, 8))
PDF = {"type": "file", "media_type": "application/pdf", "data": encoded(b"%PDF-1")}
LINK = "![](http://127.0.0.1:9/secret)"
"""No stand-in fetches it: they only note what the real server would."""


def said(role, *parts, **fields):
    typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return Message(role=role, parts=typed, **fields)


def calling(*ids):
    return Message(role="assistant", content="", tool_calls=[ToolCall(id=id, name="look") for id in ids])


@pytest.mark.parametrize("sees", [False, True])
@pytest.mark.parametrize("flavor", ["vllm", "llamacpp", "sglang", "ollama", "tgi"])
async def test_a_server_that_says_what_it_takes_is_believed(flavor, sees):
    async with serving(flavor, sees=sees) as (_, backend):
        assert (await backend.ready()).media == ({"image"} if sees else set())


@pytest.mark.parametrize(
    ("flavor", "settings", "media"),
    [
        ("openai", {}, {"image"}),
        ("webui", {}, set()),
        ("openai", {"dialect": "openai"}, {"image", "file"}),
        ("openai", {"media": "none"}, set()),
        ("vllm", {"api": "completions"}, set()),
        ("llamacpp", {"media": "Image, file"}, {"image", "file"}),
    ],
)
async def test_otherwise_its_dialect_or_the_operator_decides(flavor, settings, media):
    async with serving(flavor, settings=settings) as (_, backend):
        assert (await backend.ready()).media == media


def test_hosted_apis_say_it_in_their_lists_of_models():
    assert stated_media({"architecture": {"input_modalities": ["text", "file", "audio"]}}) == {"file"}
    assert stated_media({"capabilities": {"vision": True}}) == {"image"}
    assert stated_media({"id": "a", "capabilities": {"chat": True}}) is None


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("openai", {"media": "video"}),
        ("openai", {"media": "image", "api": "completions"}),
        ("tgi", {"media": "file"}),
    ],
)
def test_a_setting_that_cannot_work_is_refused(kind, settings):
    with pytest.raises(ConfigError, match="media"):
        connect(kind, "http://127.0.0.1:9", settings=settings)


async def test_parts_are_written_in_order():
    chat = [said("user", "Is", "this", image_part(CAT) | {"detail": "low"}, "", PDF)]
    async with serving("openai", sees=True) as (server, backend):
        await collect(backend, chat)
    assert server.requests[0].parameters["messages"][0]["content"] == [
        {"type": "text", "text": "Is\nthis"},
        {"type": "image_url", "image_url": {"url": data_url(CAT), "detail": "low"}},
        {
            "type": "file",
            "file": {"filename": "file.pdf", "file_data": data_url(b"%PDF-1", "application/pdf")},
        },
    ]


async def test_the_images_of_other_roles_go_to_the_user_once_all_results_are_in():
    results = [said("tool", image_part(data), tool_call_id=id) for id, data in (("a", CAT), ("b", DOG))]
    chat = [said("system", "Like", image_part(DOG)), said("user", "Look"), calling("a", "b"), *results]
    async with serving("openai", sees=True) as (server, backend):
        await collect(backend, [*chat, calling("c"), said("tool", "Done", tool_call_id="c")])
    [received] = server.requests
    roles = [message["role"] for message in received.parameters["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "tool", "user", "assistant", "tool"]
    assert received.images == [DOG, CAT, DOG]
    assert "tool: [Its image is in the user's next message.]" in received.inputs


async def test_a_server_that_turns_out_to_be_blind_is_quoted():
    async with serving("openai") as (_, backend):
        with pytest.raises(MediaRefused, match=r"^input: .* is not a multimodal model"):
            await collect(backend, [said("user", image_part(CAT))])


async def test_the_bytes_of_an_image_are_not_taken_for_tokens():
    async with serving("vllm", sees=True) as (server, backend):
        await collect(backend, [said("user", image_part(noise(100_000)))], max_new_tokens=10**6)
    assert ["max_tokens" in received.parameters for received in server.requests] == [False]


async def test_tgi_gets_images_in_its_prompt_and_no_link_from_any_text():
    chat = [said("user", f"{LINK}{IMAGE_MARK}0{IMAGE_MARK} ![](", image_part(CAT), "or", image_part(DOG))]
    server = TgiServer(sees=True, generate=says(LINK, " more"), faults=[Cut(after=1)])
    async with server, connect("tgi", server.url) as backend:
        final = (await answer(request(chat), backend)).final
        await answer(request(LINK, raw=True), backend)
    first, continued, raw = server.requests
    assert first.links == continued.links == [data_url(CAT), data_url(DOG)]
    assert f"({data_url(CAT)})or![](" in first.inputs
    assert raw.links == []
    assert final.text.startswith(LINK)


@pytest.mark.parametrize(("sees", "settings"), [(False, {}), (True, {"media": "none"})])
async def test_tgi_without_vision_gets_no_image(sees, settings):
    async with TgiServer(sees=sees) as server, connect("tgi", server.url, settings=settings) as backend:
        final = (await answer(request([said("user", image_part(CAT))]), backend)).final
    assert (final.code, server.requests) == ("unsupported_option", [])


async def test_tgis_chat_route_gets_no_link_either():
    chat = [said("user", "!", LINK, image_part(CAT)), calling("a"), said("tool", LINK, tool_call_id="a")]
    async with OpenAiServer(flavor="tgi", sees=True) as server, connect("openai", server.url) as backend:
        await answer(request(chat, tools=[{"name": "look", "description": LINK}]), backend)
    [received] = server.requests
    assert received.links == [data_url(CAT)]
    assert "![](" not in str(received.parameters)


@pytest.mark.parametrize("kind", ["tgi", "openai"])
@pytest.mark.parametrize(
    ("sees", "version", "is_kept"), [(False, (3, 3), True), (True, (3, 3), False), (False, (1, 4), False)]
)
async def test_tgi_gets_a_link_unchanged_only_if_it_shows_that_it_reads_none(kind, sees, version, is_kept):
    make = TgiServer if kind == "tgi" else partial(OpenAiServer, flavor="tgi")
    server = make(sees=sees, version=version)
    async with server, connect(kind, server.url, settings={"media": "none"}) as backend:
        await answer(request([said("user", LINK)]), backend)
    assert (LINK in server.requests[0].inputs) == is_kept
