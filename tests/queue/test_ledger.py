import secrets

import pytest

from harness.waiting import DEADLINE, until
from worker.protocol import Usage
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers
from worker.queue.layout import Queue
from worker.queue.ledger import Ceiling, Ledger, Reservation
from worker.queue.settlement import settle_ended


class Account:
    def __init__(self, url, timeout=DEADLINE):
        self.servers, self.id = Servers(RedisAddress.parse(url), timeout), secrets.token_hex(6)
        self.ledger = Ledger(self.servers, self.id)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await self.servers.close()

    def new(self):
        return Reservation.for_replies(self.id, [Queue.of_model("any").new_reply_id("", None)])

    async def reserve(self, reservations, *, most=10**9, **more):
        ceilings = [Ceiling("tokens_per_minute", True, most)]
        options = {"user": "ann", "tokens": 10, "requests": 1, "ceilings": ceilings} | more
        return (await self.ledger.reserve(reservations, **options))[0]

    async def stands(self, window="minute"):
        """Requests, tokens used, and tokens reserved. The key and its only user have to agree."""
        seen = set()
        for user in (None, "ann"):
            balance = await self.ledger.balance(user)
            slots = balance.used[window]
            tokens = sum(slot.prompt_tokens + slot.completion_tokens for slot in slots)
            seen.add((sum(slot.requests for slot in slots), tokens, balance.reserved_tokens))
        [stands] = seen
        return stands


async def test_each_call_counts_once_however_often_it_arrives(deployment):
    async with Account(deployment.url) as account:
        first, second = account.new(), account.new()
        assert [await account.reserve(it, most=9) for it in (first, first, second)] == [True, True, False]
        assert await account.stands() == (1, 0, 10)
        assert await account.ledger.list_open() == await until(account.ledger.take_due) == first
        for _ in range(2):
            await account.ledger.settle({first[0]: Usage(3, 4)}, [])
        assert await account.stands() == await account.stands("day") == (1, 7, 0)
        assert await account.ledger.list_open() == []


async def test_a_reply_that_moves_keeps_its_room_and_is_charged_once(redis):
    async with Account(redis.url) as account:
        first, second = account.new(), account.new()
        await account.reserve(first)
        assert await account.reserve(second, most=-1, requests=0, replaces=first)
        await account.ledger.settle({first[0]: Usage(3, 0), second[0]: Usage(3, 4)}, [])
        assert await account.stands() == (1, 7, 0)


@pytest.mark.parametrize(("timeout", "left"), [(DEADLINE, (1, 0, 10)), (None, (0, 0, 0))])
async def test_a_reservation_without_a_reply_lasts_only_while_its_submit_could_arrive(redis, timeout, left):
    async with Account(redis.url, timeout) as account:
        await account.reserve(orphans := account.new())  # Its gateway dies here.

        async def is_as_expected():
            await settle_ended(account.servers, orphans)
            return await account.stands() == left

        await until(is_as_expected)


async def test_use_stops_counting_a_window_after_it_happened(redis):
    async with Account(redis.url) as account:
        await account.reserve(first := account.new())
        await account.ledger.settle({first[0]: Usage(3, 4)}, [])
        for name in redis.keys("*"):
            assert 86_000_000 < redis.call("PTTL", name) <= 86_400_000
            now = redis.call("TIME")[0] * 1000
            redis.call("HSET", name, "minute", f"{now - 60_000} 5 50 0,{now} 1 3 4,")
        assert await account.stands() == (1, 7, 0)
        assert [await account.reserve(account.new(), most=most) for most in (6, 7)] == [False, True]
