"""The feed of finished replies takes them in batches, and still loses and holds up none."""

from contextlib import aclosing

import pytest

from harness.waiting import soon
from worker.queue import finished
from worker.queue.store import QueueStore


async def ended(site, count, **options):
    replies = await site.client.submit_copies("Hi", model=site.model, copies=count, **options)
    for reply in replies:
        await site.client.cancel(reply.id)
    return [reply.id for reply in replies]


async def read(feed, count):
    return [(await soon(anext(feed))).id for _ in range(count)]


@pytest.fixture(autouse=True)
def _no_consumer_is_slow(monkeypatch):
    monkeypatch.setattr(finished, "MAX_BATCH_SECONDS", 3600)
    monkeypatch.setattr(finished, "MAX_DIRECTORY_AGE", 3600)


def feed_of(site, client=None):
    return (client or site.client).finished("store", models=[site.model], redeliver_after=36000)


async def test_a_backlog_takes_few_round_trips(here):
    ids = await ended(here, 127)
    before = here.scripts_run()
    async with aclosing(feed_of(here)) as feed:
        assert await read(feed, 127) == ids
    assert here.scripts_run() - before == 7


@pytest.mark.parametrize("closes", ["feed", "client"])
async def test_a_consumer_that_stops_leaves_the_rest_of_its_batch_to_the_next(anywhere, closes):
    ids, client = await ended(anywhere, 15), await anywhere.new_client()
    first = feed_of(anywhere, client)
    assert await read(first, 10) == ids[:10]
    await (first.aclose() if closes == "feed" else client.__aexit__())
    async with aclosing(feed_of(anywhere)) as second:
        assert await read(second, 5) == ids[10:]
    # Only the reply at which it stopped was never acknowledged.
    async with aclosing(
        anywhere.client.finished("store", models=[anywhere.model], redeliver_after=0.001)
    ) as third:
        assert await read(third, 2) == [ids[9], ids[14]]
    await first.aclose()


async def test_a_consumer_that_turns_slow_gives_back_the_rest_of_its_batch(here, monkeypatch):
    ids = await ended(here, 15)
    async with aclosing(feed_of(here)) as slow, aclosing(feed_of(here)) as other:
        await read(slow, 7)
        monkeypatch.setattr(finished, "MAX_BATCH_SECONDS", 0)
        assert await read(slow, 2) == ids[7:9]
        assert await read(other, 6) == ids[9:]


@pytest.mark.parametrize("read_before", ["read_endings", "read_ranges", "read_owners"])
async def test_a_reply_that_is_deleted_while_it_is_loaded_is_left_out(here, monkeypatch, read_before):
    """Otherwise it would be saved without its text, or under the default tenant."""
    deleted, kept = await ended(here, 2, tenant="acme")

    async def delete_first(*arguments):
        monkeypatch.setattr(QueueStore, read_before, original)
        await here.client.delete(deleted)
        return await original(*arguments)

    original = getattr(QueueStore, read_before)
    monkeypatch.setattr(QueueStore, read_before, delete_first)
    async with aclosing(feed_of(here)) as feed:
        assert await read(feed, 1) == [kept]


async def test_a_count_of_tokens_is_not_listed(anywhere):
    count = await anywhere.submit(count_only=True)
    await anywhere.client.cancel(count.id)
    assert (await count.info()).state == "ended"
    ids = await ended(anywhere, 1)
    async with aclosing(feed_of(anywhere)) as feed:
        assert await read(feed, 1) == ids
    await anywhere.client.delete(count.id)


async def pages_of(client, tenant, **options):
    page = await client.finished_page(tenant, **options)
    pages = [page]
    while page.has_more:
        pages.append(page := await client.finished_page(tenant, **options | {"after": page.cursor}))
    return pages


async def test_pages_give_a_tenant_its_own_replies_once_each(anywhere, monkeypatch):
    monkeypatch.setattr(finished, "MAX_SCANNED_REPLIES", 4)
    client, tenant, own = anywhere.client, anywhere.model, []
    for _ in range(2):
        await ended(anywhere, 5)
        own += await ended(anywhere, 3, tenant=tenant)
    await client.delete(own.pop(1))
    pages = await pages_of(client, tenant, limit=2)
    assert [reply.id for page in pages for reply in page.replies] == own
    assert max(len(page.replies) for page in pages) == 2

    later = await ended(anywhere, 1, tenant=tenant)
    page = await (await anywhere.new_client()).finished_page(tenant, after=pages[-1].cursor)
    assert [reply.id for reply in page.replies] == later


async def test_a_page_of_large_replies_ends_early(here, monkeypatch):
    monkeypatch.setattr(finished, "MAX_PAGE_BYTES", 10_000)
    ids = await ended(here, 40, metadata={"text": "x" * 5000})
    pages = await pages_of(here.client, "default")
    assert max(len(page.replies) for page in pages) == 2
    assert [reply.id for page in pages for reply in page.replies] == ids


async def test_a_busy_queue_starves_no_other(here):
    client, tenant = here.client, here.model
    models = [here.model, f"{here.model}-too"]
    for model in models:
        for reply in await client.submit_copies("Hi", model=model, copies=3, tenant=tenant):
            await client.cancel(reply.id)
    first, second, *_ = await pages_of(client, tenant, limit=1)
    assert {first.replies[0].model, second.replies[0].model} == set(models)
