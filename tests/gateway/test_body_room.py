import asyncio

from hypothesis import given
from hypothesis import strategies as st

from harness.waiting import soon
from worker.gateway.body_room import (
    MAX_BODIES,
    MAX_BODIES_PER_TENANT,
    SMALL_REQUEST_BYTES,
    BodyRoom,
    Reservation,
)

BODY = 2**20


async def ask(room, tenant, size=BODY):
    reservation = Reservation(tenant)
    task = asyncio.create_task(room.reserve(reservation, size))
    await asyncio.sleep(0)
    return reservation, task


async def test_a_tenant_at_its_share_holds_up_only_its_own_large_requests():
    room = BodyRoom(BODY)
    held = [await ask(room, "a") for _ in range(MAX_BODIES_PER_TENANT)]
    _, waiting = await ask(room, "a")
    _, small = await ask(room, "a", SMALL_REQUEST_BYTES)
    _, other = await ask(room, "b")
    assert (waiting.done(), small.done(), other.done()) == (False, True, True)
    room.release(held[0][0])
    assert await waiting is True


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(1, 4), st.integers(0, 200)), max_size=120))
def test_the_bounds_hold_and_no_room_is_lost_whoever_leaves_when(steps):
    async def run():
        room, requests = BodyRoom(BODY), []

        def leave(index):
            reservation, task = requests.pop(index)
            task.cancel()
            room.release(reservation)
            room.release(reservation)

        for tenant, quarters, leaver in steps:
            requests.append(await ask(room, tenant, quarters * BODY // 4))
            if leaver < len(requests):
                leave(leaver)
            granted = [reservation for reservation, _ in requests if reservation.is_granted]
            assert sum(it.size for it in granted) <= MAX_BODIES * BODY
            assert sum(it.size for it in granted if it.tenant == tenant) <= MAX_BODIES_PER_TENANT * BODY
        while requests:
            assert requests[0][0].is_granted
            leave(0)
        again = [await ask(room, tenant) for tenant in "abcde" * MAX_BODIES_PER_TENANT]
        assert sum(task.done() for _, task in again) == MAX_BODIES

    asyncio.run(run())


async def test_only_one_request_at_a_time_is_larger_than_a_share():
    room, huge = BodyRoom(BODY), 16 * BODY
    first, granted = await ask(room, "a", huge)
    _, waiting = await ask(room, "b", huge)
    _, ordinary = await ask(room, "c")
    assert (granted.done(), waiting.done(), ordinary.done()) == (True, False, True)
    assert await room.reserve(first, 2 * huge) is False
    room.release(first)
    assert await waiting is True


async def test_small_requests_that_all_grow_take_turns_and_all_end():
    room, grown = BodyRoom(BODY), set()
    reservations = [(await ask(room, "a", BODY // 8))[0] for _ in range(24)]

    async def grow(reservation):
        await room.reserve(reservation, BODY)
        grown.add(reservation)
        await asyncio.sleep(0)
        assert len(grown) <= MAX_BODIES_PER_TENANT + 1
        grown.remove(reservation)
        room.release(reservation)

    await soon(asyncio.gather(*map(grow, reservations)))


async def test_a_request_that_shrinks_gives_back_its_overdraft_and_the_rest_of_its_share():
    room = BodyRoom(BODY)
    first, _ = await ask(room, "a", 16 * BODY)
    waiting = [(await ask(room, *it))[1] for it in (("a", 3 * BODY), ("b", 16 * BODY), ("a", BODY))]
    room.release(first, keep=BODY)
    await soon(asyncio.gather(*waiting[:2]))
    assert not waiting[2].done()


async def test_uploads_that_outgrow_their_room_go_on_a_few_at_a_time_and_one_for_each_tenant():
    room, arriving = BodyRoom(BODY), []
    reservations = [(await ask(room, tenant))[0] for tenant in "aabcde"]

    async def grow(reservation):
        await room.reserve(reservation, 16 * BODY, is_arriving=True)
        arriving.append(reservation.tenant)

    growing = asyncio.gather(*map(grow, reservations))
    await asyncio.sleep(0)
    assert arriving == ["a", "b", "c"]
    assert await soon(room.reserve(reservations[2], 16 * BODY)) is False  # That of b has arrived.
    for reservation in reservations[2:4] + reservations[:1]:
        room.release(reservation)
    await soon(growing)
