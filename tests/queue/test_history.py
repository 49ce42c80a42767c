"""Long logs are read in pages."""

import asyncio
from contextlib import aclosing

import pytest

from harness.waiting import soon, until
from tests.support.queues import claim, finish, say, text_of
from worker.errors import QueueUnavailable, ReplyNotFound
from worker.queue import history, log
from worker.queue import reader as log_reader
from worker.queue.store import QueueStore

TEXTS = [f"{number} " for number in range(1000)]


@pytest.fixture
async def long(here, monkeypatch):
    """A running reply of many pages. `bursts` has how many entries each turn of the loop has decoded."""
    monkeypatch.setattr(history, "MAX_ENTRIES_PER_PAGE", 50)
    monkeypatch.setattr(history, "MAX_ENTRIES_PER_READ", 200)
    monkeypatch.setattr(history, "MAX_BUSY_SECONDS", 0)
    here.reply, here.job = await here.running()
    await say(here.job, *TEXTS)
    here.bursts, decode = [0], log.decode_event

    def count(*arguments, **options):
        if here.bursts[-1] == 0:
            asyncio.get_running_loop().call_soon(here.bursts.append, 0)
        here.bursts[-1] += 1
        return decode(*arguments, **options)

    monkeypatch.setattr(log, "decode_event", count)
    return here


@pytest.mark.parametrize("reader", ["heir", "snapshot", "final", "feed", "follower"])
async def test_no_reader_of_a_long_log_decodes_more_than_a_page_at_once(long, reader):
    if reader == "heir":
        await long.job.release()
        heir = await claim(await long.worker())
        text = text_of(heir.history)
        await finish(heir)
    elif reader == "snapshot":
        text = text_of(await long.reply.snapshot())
    else:
        last = (await long.reply.snapshot())[-1]
        await long.client.cancel(long.reply.id)
        if reader == "final":
            text = (await long.reply.final()).text
        elif reader == "feed":
            async with aclosing(long.client.finished("store")) as feed:
                text = (await soon(anext(feed))).final.text
        else:
            [text] = [event.text async for event in long.client.follow(long.reply.id, after=last.cursor)]
    assert text == "".join(TEXTS)
    assert max(long.bursts) == 50


async def test_final_is_none_while_open_and_then_takes_one_entry(long):
    assert await long.reply.final() is None
    await finish(long.job, "done")
    assert ((await long.reply.final()).text, sum(long.bursts)) == ("done", 1)
    await long.client.delete(long.reply.id)
    with pytest.raises(ReplyNotFound):
        await long.reply.final()


@pytest.mark.parametrize("reader", ["final", "follower"])
async def test_a_cancelled_reply_that_is_deleted_as_it_is_read_is_not_given_without_its_text(
    long, reader, monkeypatch
):
    async def delete_first(*arguments):
        monkeypatch.setattr(QueueStore, "read_ranges", read_ranges)
        await long.client.delete(long.reply.id)
        return await read_ranges(*arguments)

    last, read_ranges = (await long.reply.snapshot())[-1], QueueStore.read_ranges
    await long.client.cancel(long.reply.id)
    monkeypatch.setattr(QueueStore, "read_ranges", delete_first)
    follower = aiter(long.client.follow(long.reply.id, after=last.cursor))
    with pytest.raises(ReplyNotFound):
        await soon(long.reply.final() if reader == "final" else anext(follower))


async def test_few_logs_are_added_up_at_once_when_many_replies_are_cancelled(here, monkeypatch):
    reading, most, go_on = set(), [], asyncio.Event()

    async def held(store, reply_id, last):
        reading.add(reply_id)
        most.append(len(reading))
        await go_on.wait()
        final = await history.read_final(store, reply_id, last)
        reading.remove(reply_id)
        return final

    monkeypatch.setattr(log_reader, "read_final", held)
    replies = [await here.submit() for _ in range(3 * log_reader.MAX_VERDICTS_AT_ONCE)]
    for reply in replies:
        await here.client.cancel(reply.id)
    finals = here.start(asyncio.gather(*(anext(aiter(reply)) for reply in replies)))
    await until(lambda: len(reading) >= log_reader.MAX_VERDICTS_AT_ONCE)
    go_on.set()
    assert {final.finish_reason for final in await soon(finals)} == {"cancelled"}
    assert max(most) == log_reader.MAX_VERDICTS_AT_ONCE


async def test_pages_of_two_versions_of_a_log_are_never_joined(long):
    pages = long.reply.pages()
    await anext(pages)
    script = """
        redis.call('DEL', KEYS[1])
        for n = 1, 1000 do redis.call('XADD', KEYS[1], n .. '-0', 'by', 'other', 'token', '{"text": "x"}') end
    """
    long.redis.call("EVAL", script, 1, long.queue.log_key(long.reply.id))
    with pytest.raises(QueueUnavailable, match="failed over"):
        [page async for page in pages]
