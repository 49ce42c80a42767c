"""What tools and hooks tell the interface, through the whole pipeline."""

import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import date

import pytest

from harness.gateway import HI
from harness.waiting import DEADLINE, until
from tests.plugins.helpers import module_of, request_for
from tests.support.queues import claim
from tests.support.replies import answer
from worker import CallContext, ReplyContext, hook, tool
from worker.coordinators.memory import MemoryJob
from worker.errors import ReplyFailed
from worker.plugins import sources
from worker.plugins.loading import open_toolbox
from worker.reply import channel
from worker.testing.scripted import ScriptedBackend, call, run_reply


@dataclass
class Source:
    url: str
    seen: date


def show_work(context):
    context.progress("Searching", 0.25)
    context.emit("source", Source("https://a.example", date(2030, 1, 2)))
    context.progress("Reading")
    return "Found."


@tool(name="search")
def in_a_thread(context: CallContext):
    return show_work(context)


@tool(name="search")
async def in_a_task(context: CallContext):
    return show_work(context)


async def reply_of(function, **options):
    return await run_reply(tool(name="work")(function), call("work"), "Done.", **options)


def of(kind, reply):
    return [event for event in reply.events if event.type == kind]


@pytest.mark.parametrize("search", [in_a_thread, in_a_task])
async def test_a_tools_events_come_in_order_before_its_result_and_the_model_sees_none(search):
    reply = await run_reply(search, call("search"), "Done.")
    called, first, data, second, result = [e for e in reply.events if e.type not in ("attempt", "token")][:-1]
    assert [(event.text, event.fraction) for event in (first, second)] == [
        ("Searching", 0.25),
        ("Reading", None),
    ]
    assert (data.name, data.value) == ("source", {"url": "https://a.example", "seen": "2030-01-02"})
    assert {event.call_id for event in (first, data, second, result)} == {called.call.id}
    assert not any(word in f"{reply.prompts} {reply.final}" for word in ("Searching", "a.example"))


async def test_every_hook_before_the_end_can_emit():
    def emitting(stage):
        def function(context: ReplyContext):
            context.emit(stage, context.user)

        function.__name__ = stage
        return hook(function)

    stages = ["before_prompt", "before_call", "after_call", "on_text"]
    reply = await run_reply(module_of(in_a_task, *map(emitting, stages)), call("search"), "Done.", user="ada")
    sent = [(event.name, event.value, bool(event.call_id)) for event in of("data", reply)]
    assert [each for each in sent if each[0] != "source"] == [
        (stage, "ada", stage.endswith("call")) for stage in stages
    ]


async def test_a_flood_of_progress_is_thinned_out_and_ends_with_the_last_report(monkeypatch):
    monkeypatch.setattr(channel, "PROGRESS_INTERVAL", DEADLINE)

    def work(context):
        for done in range(1, 5001):
            context.progress("x" * 1000, done / 5000)

    reports = of("progress", await reply_of(work))
    assert len(reports) == channel.PROGRESS_BURST + 1
    assert (len(reports[-1].text), reports[-1].fraction) == (channel.MAX_PROGRESS_CHARS, 1)


async def test_a_replys_progress_has_a_limit_across_its_calls(monkeypatch):
    monkeypatch.setattr(channel, "MAX_PROGRESS_EVENTS", 3)
    reply = await run_reply(in_a_task, call("search"), call("search"), "Done.")
    assert len(of("progress", reply)) == 3


async def test_a_fraction_is_kept_between_0_and_1():
    def work(context):
        for fraction in (-1, 7, float("nan"), float("inf")):
            context.progress("\ud83d", fraction)

    assert [event.fraction for event in of("progress", await reply_of(work))] == [0, 1, None, 1]


async def test_data_past_the_limits_is_dropped_with_a_warning_and_the_tool_goes_on(logs):
    def work(context):
        context.emit("huge", "x" * channel.MAX_DATA_BYTES)
        context.emit("deep", json.loads("[" * 300 + "]" * 300))
        for number in range(2 * channel.MAX_DATA_EVENTS):
            context.emit("row", [number, float("nan")])
        return "Sent."

    reply = await reply_of(work)
    rows = [event.value for event in of("data", reply)]
    assert reply.results == ["Sent."]
    assert rows == [[number, None] for number in range(len(rows))]
    assert len(rows) in (channel.MAX_DATA_EVENTS - 1, channel.MAX_DATA_EVENTS)
    assert sum("context.emit" in line for line in logs) == 1


async def test_a_thread_that_outlives_its_call_adds_nothing():
    contexts = []

    def later(chat):
        contexts[0].emit("late", 1)
        contexts[0].progress("Late")
        return "Done."

    reply = await run_reply(tool(name="work")(lambda context: contexts.append(context)), call("work"), later)
    assert not of("data", reply) + of("progress", reply)
    assert not contexts[0].cancelled


async def test_a_sync_tool_sees_its_timeout():
    contexts, over = [], threading.Event()

    @tool(timeout=0.01)
    def work(context):
        contexts.append(context)
        over.wait(DEADLINE)

    reply = await run_reply(work, call("work"), "Done.")
    await until(lambda: contexts)
    over.set()
    assert "no result within" in reply.results[0]
    assert contexts[0].cancelled


async def test_a_clients_cancel_reaches_a_sync_tool_and_after_reply(here):
    stopped, endings = threading.Event(), []

    @tool(timeout=DEADLINE)
    def crawl(context):
        context.progress("Crawling")
        while not (context.cancelled or stopped.wait(0.001)):
            pass
        endings.append("stopped")

    @hook
    def after_reply(final):
        endings.append(final.finish_reason)

    source = sources.Source(name="web", kind="python", target="web", imported=module_of(crawl, after_reply))
    async with open_toolbox([source]) as toolbox:
        parts = {"tools": ["crawl"], "toolbox": toolbox, "hooks": toolbox.hooks}
        await here.runner(ScriptedBackend(call("crawl")), concurrency=1, **parts)
        reply = await here.submit(HI, plugins=["crawl"])
        watcher = here.watch(reply)
        try:
            await until(lambda: of("progress", watcher))
            await here.client.cancel(reply.id)
            await until(lambda: len(endings) == 2)
        finally:
            stopped.set()
    assert sorted(endings) == ["cancelled", "stopped"]


def test_a_context_that_a_test_makes_takes_events_and_is_not_cancelled():
    context = CallContext(call_id="c", reply_id="r", tenant="t", user=None, metadata={})
    assert (show_work(context), context.cancelled) == ("Found.", False)


async def test_after_reply_sees_each_final_and_its_failure_changes_nothing(logs):
    seen = []

    @hook("after_reply")
    def broken(final):
        final.text = "Changed."
        raise OSError

    @hook
    async def after_reply(final, usage, request):
        await asyncio.sleep(0)
        seen.append((final.type, final.text, usage.completion_tokens, request.user))

    plugin = module_of(broken, after_reply)
    assert (await run_reply(plugin, "All is well.", user="ada")).text == "All is well."
    with pytest.raises(ReplyFailed):
        await run_reply(plugin)
    assert seen == [("generated_text", "All is well.", 3, "ada"), ("error", "", 0, None)]
    assert sum("The hook sample.broken failed" in line for line in logs) == 2


@pytest.mark.parametrize(
    ("meanwhile", "seen"), [("nothing", ["eos_token"]), ("cancel", ["cancelled"]), ("handover", [])]
)
async def test_after_reply_sees_only_the_final_that_readers_get(here, meanwhile, seen):
    """The job ends or moves just before this worker's final event is written."""
    reply = await here.submit(HI)
    job, endings = await claim(await here.worker()), []

    def late(write):
        async def write_late(event):
            if event.type == "generated_text" and meanwhile == "cancel":
                await here.client.cancel(reply.id)
            elif event.type == "generated_text" and meanwhile == "handover":
                await job.release(force=True)
            await write(event)

        return write_late

    @hook
    def after_reply(final):
        endings.append(final.finish_reason)

    job.send, job.commit = late(job.send), late(job.commit)
    source = sources.Source(name="audit", kind="python", target="audit", imported=after_reply)
    async with open_toolbox([source]) as toolbox:
        await answer(job, ScriptedBackend("Hello."), hooks=toolbox.hooks)
    assert endings == seen


async def test_a_stream_of_data_does_not_hold_progress_back(monkeypatch):
    monkeypatch.setattr(channel, "PROGRESS_BURST", 0)
    monkeypatch.setattr(channel, "PROGRESS_INTERVAL", 0.05)
    monkeypatch.setattr(channel, "MAX_DATA_EVENTS", 10**6)
    monkeypatch.setattr(channel, "MAX_DATA_BYTES", 10**6)
    job = MemoryJob(request_for())
    async with asyncio.timeout(DEADLINE), channel.Channel(job).of_call("call") as context:
        context.progress("Reading")
        while not of("progress", job):
            job.events.clear()
            context.emit("row", 1)
            await asyncio.sleep(0)
        assert of("progress", job)[0].text == "Reading"
