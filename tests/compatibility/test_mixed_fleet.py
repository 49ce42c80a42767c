"""The last release and today's code, in real processes on one Redis, as during an upgrade."""

from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import aiohttp
import pytest

from harness.fleet import MODEL, Fleet
from harness.gateway import events_of, gateway_process
from harness.pictures import image_part, picture
from harness.waiting import soon, until
from tests.compatibility import release
from tests.compatibility.release import assert_runs_the_release, with_released_client
from tests.compatibility.thinking_server import HELD_AFTER, ThinkingServer
from tests.support.queues import QueueRig
from worker import Client, protocol
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.errors import UnsupportedOption
from worker.protocol import OPTIONS, Message, WorkRequest, requirements
from worker.protocol.values import Trait, fields_with

PLUGIN = Path(__file__).with_name("till_plugin.py")
THOUGHTFUL = [
    Message(role="user", content="Hi"),
    Message(role="assistant", content="Hello", reasoning="A greeting."),
    Message(role="user", content="Pay"),
]


def ask(text=""):
    return [{"role": "user", "content": f"Pay, and {text}"}]


class Upgrade:
    """Starts workers of either release, each with a model server of its own."""

    def __init__(self, fleet, stack, receipts):
        self.fleet, self._stack, self._receipts = fleet, stack, receipts

    async def start(self, code, *, stalls=False):
        server = ThinkingServer(hold_after=HELD_AFTER if stalls else None)
        await self._stack.enter_async_context(server)
        options = [f"till_plugin.receipts={self._receipts}", f"till_plugin.hangs={stalls}"]
        env = release.environment() if code == "old" else None
        process = await self.fleet.start(env=env, tools=PLUGIN, tool_option=options, backend_url=server.url)
        if code == "old":
            assert_runs_the_release(process)
        process.server = server
        return process

    def calls_of(self, name):
        """The amount and the id of each call that was run for a reply."""
        lines = self._receipts.read_text().splitlines()
        return [tuple(line.split()[1:]) for line in lines if line.split()[0] == name]

    async def submit(self, name, chat, **options):
        metadata = {"name": name, "in_tool": name == "tool"}
        return await self.fleet.submit(chat, plugins=["pay"], metadata=metadata, **options)


@pytest.fixture
async def upgrade(redis, tmp_path):
    release.environment()
    (tmp_path / "receipts").touch()
    async with (
        AsyncExitStack() as stack,
        Fleet(redis.url, backend="openai", tokenizer="none", concurrency=16) as fleet,
    ):
        yield Upgrade(fleet, stack, tmp_path / "receipts")


def assert_is_whole(final):
    assert (final.text.split(), final.finish_reason) == (["Paying.", "That", "makes", "three."], "eos_token")
    assert final.reasoning == "First one.Now two.All paid."


async def has_stored(reply, mark):
    return "".join(getattr(event, "text", "") for event in await reply.snapshot()).endswith(mark)


async def test_released_worker_runs_a_job_that_names_its_conversation(upgrade):
    await upgrade.start("old")
    assert_is_whole(await soon((await upgrade.submit("named", ask(), conversation="a")).result()))


async def test_released_client_and_gateway_are_served_by_a_new_worker(upgrade, redis):
    await upgrade.start("new")
    keyed = await upgrade.submit("keyed", ask(), idempotency_key="k")
    finals = [await soon(keyed.result())]
    body = """
        own = await client.submit(given["chat"], model=given["model"], plugins=["pay"])
        read = []
        for reply in (client.follow(given["id"]), own):
            kinds = [event.type async for event in reply if event.type != "token"]
            read.append([reply.id, kinds, (await reply.result()).text, (await reply.result()).messages])
        feed = client.finished("archive")
        saved = [(await anext(feed)).final.text for _ in read]
        await feed.aclose()
        [status] = await client.status()
        return read, saved, status.workers[0].tools, await client.models()
    """
    read, saved, tools, models = await with_released_client(
        redis.url, body, {"chat": ask(), "model": MODEL, "id": keyed.id}
    )
    finals.append(await upgrade.fleet.client.follow(read[1][0]).result())
    for final, (_, kinds, text, messages) in zip(finals, read, strict=True):
        assert_is_whole(final)
        assert final.steps[0].reasoning == "First one."  # a field that the release would refuse
        assert kinds == [*["reasoning", "tool_call", "tool_result"] * 2, "reasoning", "generated_text"]
        assert text == final.text
        assert [turn["content"] for turn in messages] == [turn["content"] for turn in final.messages]
    assert (saved, tools, models) == ([final.text for final in finals], ["pay"], [MODEL])

    chat = {"model": MODEL, "messages": ask(), "plugins": ["pay"]}
    async with gateway_process(redis, env=release.environment()) as gateway, aiohttp.ClientSession() as http:
        assert_runs_the_release(gateway)
        async with http.post(f"{gateway.url}/v1/chat/completions", json=chat) as response:
            message = (await response.json())["choices"][0]["message"]
        async with http.post(f"{gateway.url}/v1/chat/completions", json=chat | {"stream": True}) as response:
            *chunks, end = [data async for _, data in events_of(response)]
    streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert (message["content"], streamed, end) == (finals[0].text, finals[0].text, "[DONE]")
    assert message["reasoning_content"] == finals[0].reasoning


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
async def test_replies_are_taken_over_between_releases_and_each_call_runs_once(upgrade, first, second):
    victim = await upgrade.start(first, stalls=True)
    cuts, replies = ("First o", "Payin", "Now t", "All p", "That ma"), {}
    for number, mark in enumerate(cuts):
        reply = replies[str(number)] = await upgrade.submit(str(number), ask(f'stop after "{mark}"'))
        await until(partial(has_stored, reply, mark))
    replies["tool"] = await upgrade.submit("tool", ask())
    await until(lambda: upgrade.calls_of("tool") and victim.server.held_streams == len(cuts))
    heir = await upgrade.start(second)
    await victim.kill()

    for name, reply in replies.items():
        final = await soon(reply.result())
        events = await reply.snapshot()
        assert_is_whole(final)
        assert (events[0].worker, events[-1].worker) == (victim.id, heir.id)
        assert "".join(event.text for event in events if event.type == "token") == final.text
        logged = [event.call for event in events if event.type == "tool_call"]
        assert upgrade.calls_of(name) == [("1", logged[0].id), ("2", logged[1].id)]
        results = [step.content for step in final.steps if step.role == "tool"]
        assert results[1:] == ["Paid 2."]
        assert ("not known" in results[0]) if name == "tool" else (results[0] == "Paid 1.")


async def test_released_worker_never_claims_a_job_that_needs_something_new(upgrade, redis):
    victim = await upgrade.start("new", stalls=True)
    # Its call ids are salted, which its log says from the end of its first pass on.
    widened = await upgrade.submit("widened", ask('stop after "Now t"'), idempotency_key="k")
    await until(lambda: has_stored(widened, "Now t"))
    old = await upgrade.start("old")
    await victim.kill()
    await until(lambda: waits(widened))
    with pytest.raises(UnsupportedOption, match=r"need upgrading .* reasoning"):
        await upgrade.submit("refused", THOUGHTFUL)
    with pytest.raises(UnsupportedOption, match="takes images"):
        await upgrade.submit("refused", [Message(role="user", parts=[image_part(picture())])])
    with pytest.raises(UnsupportedOption, match=r"need upgrading .* count_only"):
        await upgrade.submit("refused", ask(), count_only=True)
    with pytest.raises(UnsupportedOption, match=r"^secrets: .* need upgrading"):
        await upgrade.submit("refused", ask(), secrets={"bank": "t0ken"})

    async with RedisCoordinator(redis.url, model=MODEL, tools=["pay"]):
        from_the_start = await upgrade.submit("from-the-start", THOUGHTFUL, priority=100)
        copies = await upgrade.fleet.client.submit_copies(ask(), model=MODEL, copies=2, plugins=["pay"])
        count = await upgrade.submit("count", ask(), count_only=True, priority=100)
        secret = await upgrade.submit("secret", ask(), secrets={"bank": "t0ken"}, priority=100)
    plain = await upgrade.submit("plain", ask(), priority=-100)
    assert_is_whole(await soon(plain.result()))
    assert {event.worker for event in await plain.snapshot()} == {old.id}
    assert await waits(widened)
    assert [await waits(reply) for reply in (from_the_start, count, secret, *copies)] == [True] * 5

    await upgrade.start("new")
    for name, reply in (("widened", widened), ("from-the-start", from_the_start)):
        assert_is_whole(await soon(reply.result()))
        assert old.id not in {event.worker for event in await reply.snapshot()}
        assert [amount for amount, _ in upgrade.calls_of(name)] == ["1", "2"]
    for reply in copies:
        assert_is_whole(await soon(reply.result()))


async def waits(reply):
    return (await reply.info()).state == "waiting"


async def test_released_client_can_end_and_archive_replies_whose_input_is_shared_or_gone(redis):
    body = """
        for reply_id in given:
            await client.cancel(reply_id)
        feed = client.finished("archive")
        return [[(done := await anext(feed)).tenant, done.metadata] for _ in range(3)]
    """
    async with QueueRig(redis) as site:
        worker = await site.worker(retention=0.1)  # The shared input is reviewed after that time.
        owner = {"tenant": "acme", "metadata": {"row": 1}}
        copies = await site.client.submit_copies("Hi", model=site.model, copies=2, **owner)
        await site.submit()  # It keeps the queue busy, so that its keys are not simply deleted.
        await site.stop(worker)
        site.redis.call("HSET", site.queue.prefix + "state", "retention", 3_600_000)
        await site.client.cancel((await site.submit(bound=True, **owner)).id)
        archived = await with_released_client(redis.url, body, [reply.id for reply in copies])
        assert archived == [["acme", {"row": 1}]] * 3
        await site.worker()
        await until(lambda: not {"inputs", "copies"} & set(site.key_names()))


async def test_repeated_submit_matches_across_releases_in_both_directions(redis):
    options = {
        "model": "m",
        "user": "ada",
        "metadata": {"b": 1, "a": 2},
        "max_new_tokens": 1024,
        "plugins": ["pay", {"url": "http://127.0.0.1/plugin"}],
        "tools": [{"name": "look", "description": "Look.", "parameters": {"type": "object"}}],
        "tool_choice": {"name": "look"},
        "do_sample": False,
        "stop": ["."],
        "plugin_max_depth": 2,
        "parallel_tool_calls": False,
        "tool_prompt": "Be brief.",
        "safety_level": 1,
        "on_overflow": "cut",
    }
    for name, declared in OPTIONS.items():
        if declared.example is not None and Trait.ADDED not in declared.traits:
            options.setdefault(name, declared.example)
    chat = [
        *ask(),
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c", "name": "look", "arguments": {"a": 1}}],
        },
        {"role": "tool", "content": "Seen", "tool_call_id": "c"},
    ]
    body = """
        chat, options = given
        return [(await client.submit(chat, idempotency_key=key, **options)).id for key in ("new", "old")]
    """
    async with Client(redis.url) as client:
        first = await client.submit(chat, idempotency_key="new", **options)
        ids = await with_released_client(redis.url, body, [chat, options])
        second = await client.submit(chat, idempotency_key="old", **options)
        assert ids == [first.id, second.id]
        assert (await client.status(["m"]))[0].waiting == 2


async def test_every_field_of_a_request_that_the_release_lacks_is_a_requirement(redis):
    body = """
        schemas = worker.protocol.WorkRequest.model_json_schema()
        models = {"WorkRequest": schemas, **schemas["$defs"]}
        return {name: list(schema.get("properties", ())) for name, schema in models.items()}
    """
    released = await with_released_client(redis.url, body)
    names = {"WorkRequest", *WorkRequest.model_json_schema()["$defs"]}
    # A model that the release lacks altogether is reached only through such a field.
    models = [getattr(protocol, name) for name in names & released.keys() if released[name]]
    assert {Message, WorkRequest, protocol.SamplingParameters} <= set(models)
    for model in models:
        added = model.model_fields.keys() - released[model.__name__]
        assert added == fields_with(Trait.ADDED, model), model.__name__
        assert {f"field:{name}" for name in added} <= requirements.met_by_worker([])
