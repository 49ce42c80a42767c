"""Which worker gets which job, and what a caller is told when none can."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.pictures import image_part, picture
from harness.waiting import soon, until
from tests.support.queues import claim, claims_nothing, finish, say
from worker.errors import UnknownTool, UnsupportedOption
from worker.protocol import Message, RewrittenPromptResponse, ToolResultResponse, requirements
from worker.queue import routing

PICTURE = Message(role="user", parts=[image_part(picture())])


def test_tools_are_stored_as_the_first_release_stored_them():
    assert routing.encode(["tool:b", "tool:a", "tool:b"]) == "0eb5b8d6f81b,a8950f05d344,"
    assert routing.encode([]) == "-"


@given(st.text())
def test_no_tool_is_stored_like_another_kind_of_requirement(name):
    assert re.fullmatch("[0-9a-f]{12},", routing.encode([f"tool:{name}"]))
    assert re.fullmatch("x[0-9a-f]{11},", routing.encode([f"media:{name}"]))


@given(st.sets(st.text()), st.sets(st.text()))
def test_a_stored_set_widens_to_the_union(first, second):
    assert routing.encode(second, routing.encode(first)) == routing.encode(first | second)


@pytest.mark.parametrize(
    ("required", "offers", "kind", "message"),
    [
        ("tool:a media:image", [""], UnknownTool, "plugins: .* a tool named 'a'"),
        ("tool:a tool:b", ["tool:a", "tool:b"], UnknownTool, "no one worker .* all of these tools"),
        ("media:image field:parts", ["field:parts"], UnsupportedOption, "input: no worker .* takes images"),
        ("tool:a field:reasoning", ["tool:a"], UnsupportedOption, "need upgrading .* reasoning"),
        ("tool:a media:image", ["tool:a", "media:image"], UnsupportedOption, "no one .* media:image, tool:a"),
    ],
)
def test_a_refusal_names_its_cause(required, offers, kind, message):
    with pytest.raises(kind, match=message):
        raise routing.refusal(required.split(), [routing.encode(offer.split()) for offer in offers])


async def test_an_image_goes_only_to_a_worker_that_takes_images(here):
    blind = await here.worker()
    with pytest.raises(UnsupportedOption, match="takes images"):
        await here.submit([PICTURE])
    sighted = await here.worker(media=["image"])
    picture, plain = await here.submit([PICTURE]), await here.submit()
    assert (await claim(blind)).request.id == plain.id
    assert await claims_nothing(blind)
    assert (await claim(sighted)).request.id == picture.id


async def test_a_job_is_not_refused_while_its_only_worker_may_be_about_to_come_back(here):
    """After Redis was away, every lease has lapsed, and any worker may be the first to renew its own."""
    blind, sighted = await here.worker(), await here.worker(media=["image"])
    for worker in (blind, sighted):
        await here.kill(worker)
    here.redis.call("ZADD", here.queue.prefix + "workers", "XX", 1, sighted.worker_id)
    assert await (await here.submit([PICTURE])).position() == 0


async def test_once_a_tool_has_returned_an_image_only_a_worker_that_takes_images_goes_on(here):
    worker, reply = await here.worker(media=["image"]), await here.submit()
    job = await claim(worker)
    result = ToolResultResponse(request_id=reply.id, call_id="a", content="", images=tuple(PICTURE.media))
    await soon(job.commit(result))
    await job.release()
    await until(lambda: "waiting" in here.key_names())
    assert await claims_nothing(await here.worker())
    assert (await claim(worker)).history == [result]


@pytest.mark.parametrize("is_undone_by_a_failover", [False, True])
async def test_a_job_needs_more_once_its_log_holds_more(here, is_undone_by_a_failover):
    worker = await here.worker(tools=["clock"], media=["image"])
    reply = await here.submit(plugins=["clock"])
    job, jobs = await claim(worker), here.queue.prefix + "jobs"
    record = here.redis.call("HGET", jobs, reply.id)
    rewrite = RewrittenPromptResponse(request_id=reply.id, hook="h", input=[PICTURE])
    await soon(job.commit(rewrite))
    if is_undone_by_a_failover:
        here.redis.call("DEL", here.queue.log_key(reply.id))
        here.redis.call("HSET", jobs, reply.id, record)
    await say(job, "a")
    assert here.redis.call("HGET", jobs, reply.id).split()[3] == routing.encode(
        {"tool:clock", *requirements.of_event(rewrite)}
    )

    await job.release()
    await until(lambda: "waiting" in here.key_names())
    assert await claims_nothing(await here.worker(tools=["clock"]))
    assert await claims_nothing(await here.worker(media=["image"]))
    assert (await claim(worker)).history[0] == rewrite


async def test_only_a_job_with_an_idempotency_key_has_a_birth_and_each_has_its_own(here):
    worker, births = await here.worker(), []
    for key in (None, "k", "k"):
        reply = await here.submit(idempotency_key=key)
        job = await claim(worker)
        await job.release()
        heir = await claim(worker)
        assert heir.birth == job.birth
        births.append(job.birth)
        await finish(heir)
        await here.client.delete(reply.id)
    assert (births[0], len(set(births))) == ("", 3)
