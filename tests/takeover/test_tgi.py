"""Worker processes in front of a TGI stand-in are killed, frozen and drained."""

import asyncio
import signal
from dataclasses import replace

import pytest

from harness.fleet import on_tgi
from harness.processes import run_to_end
from harness.tgi_server import Cut, TgiServer
from harness.waiting import DEADLINE, soon, until
from tests.support.queues import events_of, text_of
from worker.errors import ReplyFailed

MOMENT = 3
# A prompt, the model's tokens, and the reply. Each fault lands after the third token.
CASES = {
    "Plain:": ([" one", " two", " three", " four"], " one two three four"),
    "Inside a stop:": ([" one", " two", " EN", "D", " never"], " one two "),
    "Inside what is no stop:": ([" one", " two", " EN", "GINE", " on"], " one two ENGINE on"),
    "Inside a character:": ([" one", "", "", "🙂", " two"], " one🙂 two"),
    "Over budget:": ([f" {number}" for number in range(20)], " 0 1 2 3 4 5 6 7"),
}


def recite(inputs, parameters):
    prompt, _, written = inputs.partition(":")
    tokens = list(CASES[prompt + ":"][0])
    while written:
        written = written.removeprefix(tokens.pop(0))
    return tokens


async def submit_cases(fleet):
    return [await fleet.submit(prompt, stop=["END"], max_new_tokens=8, seed=7) for prompt in CASES]


async def read_all(replies):
    logs = await asyncio.gather(*map(events_of, replies))
    return [[replace(event, request_id="") for event in events] for events in logs]


async def have_tokens(replies, count):
    return all([len(await reply.snapshot()) >= count for reply in replies])


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda fault: fault.name
)
async def test_replies_equal_an_undisturbed_run(fleet, tgi, fault):
    tgi.generate = recite
    victim = await fleet.start()
    undisturbed = await read_all(await submit_cases(fleet))
    assert [text_of(events) for events in undisturbed] == [text for _, text in CASES.values()]

    tgi.hold_after = MOMENT
    replies = await submit_cases(fleet)
    reading = asyncio.create_task(read_all(replies))
    await until(lambda: have_tokens(replies, MOMENT))
    heir = await fleet.start()
    tgi.hold_after = None  # the victim's streams stay held
    victim.signal(fault)
    disturbed = await reading

    assert disturbed == undisturbed
    for events in disturbed:
        assert [event.worker for event in events] == [victim.id] * MOMENT + [heir.id] * (len(events) - MOMENT)
    if fault is signal.SIGTERM:
        assert await victim.wait() == 0
    victim.signal(signal.SIGCONT)
    await until(lambda: tgi.open_streams == 0)
    assert await read_all(replies) == undisturbed


async def test_thawed_worker_writes_nothing_stops_generating_and_works_on(fleet, tgi):
    async with TgiServer(hold_after=5) as other:
        sleeper, tgi.hold_after = await fleet.start(), 2
        reply = await fleet.submit("Go:")
        await until(lambda: have_tokens([reply], 2))
        heir = await fleet.start(concurrency=1, **on_tgi(other))
        sleeper.signal(signal.SIGSTOP)
        await until(lambda: have_tokens([reply], 7))

        # It wakes to more tokens than the log has, while the reply is still open.
        tgi.release()
        tgi.hold_after = 30
        await until(lambda: tgi.requests[0].sent == 30)
        sleeper.signal(signal.SIGCONT)
        await until(lambda: tgi.disconnects == 1)
        tgi.release()
        later = await events_of(await fleet.submit("Next:"))
        other.release()
        events = await events_of(reply)

    assert text_of(events) == events[-1].text == tgi.text_for("Go:")
    assert {event.worker for event in events[2:]} == {heir.id}
    assert {event.worker for event in later} == {sleeper.id}


async def test_drain_lets_a_short_reply_finish_and_claims_no_other(fleet, tgi, redis):
    worker, tgi.hold_after = await fleet.start(), 2
    running = await fleet.submit("Short:")
    await until(lambda: tgi.held_streams)
    worker.signal(signal.SIGTERM)
    await worker.says("Draining")
    waiting = await fleet.submit("Later:")
    tgi.release()
    assert await worker.wait() == 0
    assert (await soon(running.result())).text == tgi.text_for("Short:")
    assert (await waiting.position(), len(tgi.requests)) == (0, 1)

    for reply in (running, waiting):
        await fleet.client.delete(reply.id)
    assert redis.keys() == []


@pytest.mark.parametrize("tokens", [0, 3])
async def test_cancel_closes_the_backend_request_and_frees_the_slot(fleet, tgi, tokens):
    await fleet.start(concurrency=1, lease=DEADLINE)
    tgi.hold_after = tokens
    reply = await fleet.submit("Go:")
    await until(lambda: tgi.held_streams)
    await until(lambda: have_tokens([reply], tokens))
    await fleet.client.cancel(reply.id)
    await until(lambda: tgi.disconnects == 1)
    final = await soon(reply.result())
    assert (final.finish_reason, final.usage.completion_tokens) == ("cancelled", tokens)
    tgi.release()
    assert (await soon((await fleet.submit("Next:")).result())).text == tgi.text_for("Next:")


async def test_deadline_closes_the_backend_request(fleet, tgi):
    await fleet.start()
    tgi.hold_after = 2
    with pytest.raises(ReplyFailed) as failure:
        await soon((await fleet.submit("Go:", deadline=DEADLINE / 30)).result())
    assert failure.value.code == "deadline_exceeded"
    await until(lambda: tgi.disconnects == 1)


async def test_worker_claims_only_what_it_has_room_for(fleet, tgi):
    tgi.hold_after = 1
    replies = [await fleet.submit(f"Job {number}:") for number in range(5)]
    await fleet.start(concurrency=2)
    await until(lambda: have_tokens(replies[:2], 1))
    assert [await reply.position() for reply in replies] == [None, None, 0, 1, 2]


async def test_worker_whose_backend_is_down_claims_nothing_and_gives_its_replies_away(fleet, tgi):
    stranded, tgi.hold_after = await fleet.start(), 2
    running = await fleet.submit("Running:")
    await until(lambda: have_tokens([running], 2))
    await tgi.stop()
    await stranded.says("Taking no jobs")
    waiting = await fleet.submit("Waiting:")

    async with TgiServer() as healthy:
        assert await waiting.position() == 0
        heir = await fleet.start(**on_tgi(healthy))
        resumed, fresh = await events_of(running), await events_of(waiting)
    assert (text_of(resumed), text_of(fresh)) == (tgi.text_for("Running:"), tgi.text_for("Waiting:"))
    assert {event.worker for event in (*resumed[2:], *fresh)} == {heir.id}


async def test_stream_that_breaks_goes_on_unnoticed(fleet, tgi):
    await fleet.start()
    undisturbed = await read_all([await fleet.submit("Go:", seed=7)])
    tgi.faults.extend([Cut(after=4), Cut(after=0), Cut(after=9)])
    assert await read_all([await fleet.submit("Go:", seed=7)]) == undisturbed
    assert not tgi.faults


async def test_job_that_kills_workers_is_given_up_and_listed_and_its_neighbours_survive(fleet, tgi, redis):
    tgi.token_delay = 0.02
    innocents = {prompt: await fleet.submit(prompt) for prompt in ("A:", "B:", "C:")}
    poison = await fleet.submit("Poison:")
    await fleet.start()
    killed = set()
    async with asyncio.timeout(4 * DEADLINE):
        async for event in poison:
            if event.worker and event.worker not in killed:
                killed.add(event.worker)
                await fleet.author_of(event).kill()
                await fleet.start()

    assert (event.code, event.retryable) == ("poison_job", False)
    assert 3 <= len(killed) <= 6
    for prompt, reply in innocents.items():
        assert (await soon(reply.result())).text == tgi.text_for(prompt)
    assert poison.id in (await run_to_end("status", coordinator=redis.url)).stdout
