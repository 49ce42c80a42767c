"""Redis itself misbehaves."""

import asyncio
from types import SimpleNamespace

import pytest

from harness.redis_servers import HOST, RedisCluster, RedisSentinel, RedisServer, wait_for
from harness.waiting import SECOND, soon, until
from tests.support.proxy import Proxy
from tests.support.queues import QueueRig, claim, events_of, finish, say, text_of, token
from worker.coordinators.base import Interruption
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.errors import ConfigError, QueueFull, QueueUnavailable, ReplyFailed, ReplyNotFound
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers


def deaths_of(site, reply):
    return int(site.redis.call("HGET", site.queue.prefix + "jobs", reply.id).split()[5])


async def assert_reply_is_undisturbed_by(site, fault, **options):
    worker, reply = await site.worker(**options), await site.submit()
    job, reader = await claim(worker), site.watch(reply)
    rival = site.start((await site.worker(**options)).claim())
    await say(job, "a")
    await reader.sees("a")

    during = site.start(fault())
    said = "a"
    while not during.done():
        said += (text := f" {len(said)}")
        await job.send(token(job, text))
        await asyncio.sleep(0.01)
    during.result()
    await say(job, "z")
    await reader.sees(said + "z")

    later = await site.submit()
    assert (await soon(rival)).request.id == later.id
    await finish(job, said + "z")
    assert (await reader.final()).text == reader.text == text_of(await events_of(reply))
    assert reader.resets == 0
    await site.client.cancel(later.id)
    await soon(rival.result().interrupted())


async def test_dropped_connections_disturb_nothing(here):
    async def drop():
        for _ in range(5):
            await asyncio.to_thread(here.redis.drop_connections)
            await asyncio.sleep(0.1)

    await assert_reply_is_undisturbed_by(here, drop)


async def test_flushed_script_cache_disturbs_nothing(here):
    await assert_reply_is_undisturbed_by(here, lambda: asyncio.to_thread(here.redis.call, "SCRIPT FLUSH"))


@pytest.mark.parametrize(("harm", "heal"), [("kill", "start"), ("freeze", "thaw")])
async def test_outage_longer_than_the_lease_disturbs_nothing(here, harm, heal):
    async def outage():
        getattr(here.redis, harm)()
        await asyncio.sleep(1.5 * SECOND)
        await asyncio.to_thread(getattr(here.redis, heal))

    await assert_reply_is_undisturbed_by(here, outage, lease=SECOND)


async def test_full_redis_refuses_new_jobs_and_lets_accepted_ones_end(here):
    done, cancelled = await here.submit(), await here.submit()
    here.redis.call("CONFIG SET", "maxmemory", 1)
    with pytest.raises(QueueFull, match="out of memory"):
        await here.submit()
    job, reader = await claim(await here.worker()), here.watch(done)
    await say(job, "a")
    await reader.sees("a")
    await finish(job, "a")
    await here.client.cancel(cancelled.id)
    assert (await soon(done.result())).text == "a"
    assert (await soon(cancelled.result())).finish_reason == "cancelled"
    feed = here.client.finished("store")
    assert [(await soon(anext(feed))).id for _ in range(2)] == [done.id, cancelled.id]
    await feed.aclose()
    assert (await here.status()).waiting == 0


async def test_worker_resends_what_the_log_lost(here):
    reply, job = await here.running()
    reader = here.watch(reply)
    await say(job, *"abc")
    await reader.sees("abc")
    here.redis.call("DEL", here.queue.log_key(reply.id))
    await say(job, "d")
    await finish(job, "abcd")
    await reader.final()
    assert (reader.text, reader.resets) == ("abcd", 0)
    assert text_of(await events_of(reply)) == "abcd"


async def test_reader_gets_an_error_when_redis_loses_everything(here):
    running, job = await here.running()
    readers = [here.watch(running), here.watch(await here.submit())]
    await say(job, "a")
    await readers[0].sees("a")
    here.redis.call("FLUSHALL")
    for reader in readers:
        with pytest.raises(ReplyNotFound):
            await reader.final()
    assert await soon(job.interrupted()) is Interruption.LOST


@pytest.mark.parametrize("evicted", ["jobs", "waiting", "reply"])
async def test_evicted_key_fails_its_reply_and_no_later_one(here, evicted):
    lost = await here.submit()
    here.redis.call("DEL", *here.redis.keys(f"{here.queue.prefix}{evicted}*"))
    later, job = await here.running()
    assert job.request.id == later.id
    await finish(job)
    with pytest.raises((ReplyNotFound, ReplyFailed)):
        await soon(lost.result())
    assert not {"jobs", "waiting", "lines", "turns", "tenants", "held"} & set(here.key_names())


@pytest.mark.parametrize("damage", [("XDEL", "2-0"), ("XADD", "4-0", "odd", "entry")])
async def test_damaged_log_fails_its_reply_alone(here, damage):
    damaged, job = await here.running()
    await say(job, *"abc")
    await job.release()
    await until(lambda: "waiting" in here.key_names())
    here.redis.call(damage[0], here.queue.log_key(damaged.id), *damage[1:])
    later, job = await here.running()
    assert job.request.id == later.id
    with pytest.raises((ReplyNotFound, ReplyFailed)):
        await soon(damaged.result())
    await finish(job, "fine")
    assert (await soon(later.result())).text == "fine"


async def test_command_cancelled_in_flight_leaves_no_answer_for_the_next(here):
    here.redis.call("MSET", "a", "1", "b", "2")
    servers = Servers(RedisAddress.parse(here.redis.url))
    await servers.execute(here.queue, ("PING",))
    for turns in range(20):
        getting = asyncio.create_task(servers.execute(here.queue, ("GET", "a")))
        for _ in range(turns):
            await asyncio.sleep(0)
        getting.cancel()
        await asyncio.wait([getting])
        assert await servers.execute(here.queue, ("GET", "b")) == [b"2"]
    await servers.close()


async def test_client_gives_up_on_a_dead_server_and_works_again_after(here):
    client, reply = await here.new_client(timeout=0.3 * SECOND), await here.submit()
    reader = here.watch(client.follow(reply.id))
    await client.models()
    here.redis.kill()
    with pytest.raises(QueueUnavailable):
        await client.submit("Hi", model=here.model)
    with pytest.raises(QueueUnavailable):
        await reader.final()
    here.redis.start()
    await client.cancel(reply.id)
    assert (await soon(client.follow(reply.id).result())).finish_reason == "cancelled"


async def test_worker_cut_off_from_redis_loses_its_job_without_blame(here):
    async with (
        Proxy(here.redis.port) as proxy,
        QueueRig(SimpleNamespace(url=f"redis://{HOST}:{proxy.port}")) as far,
    ):
        worker, reply = await far.worker(model=here.model), await here.submit()
        job = await claim(worker)
        proxy.cut()
        await claim(await here.worker())
        assert (deaths_of(here, reply), worker.connected) == (1, False)
        proxy.mend()
        assert await soon(job.interrupted()) is Interruption.LOST
        await until(lambda: deaths_of(here, reply) == 0)


async def test_handover_soon_after_a_fault_takes_back_no_earlier_death(here):
    reply, _ = await here.running()
    await here.kill(here._workers[0])
    worker = await here.worker()
    job = await claim(worker)
    here.redis.drop_connections()
    await until(lambda: worker._last_fault > 0)
    await job.release()
    await until(lambda: not worker._leases)
    await worker._renew()
    assert deaths_of(here, reply) == 1


async def test_false_death_is_taken_back_once_though_a_heartbeat_fails(here):
    reply, _ = await here.running()
    await here.kill(here._workers[0])
    async with (
        Proxy(here.redis.port) as proxy,
        QueueRig(SimpleNamespace(url=f"redis://{HOST}:{proxy.port}")) as far,
    ):
        worker = await far.worker(model=here.model)
        await claim(worker)
        proxy.cut()
        await here.worker()
        await until(lambda: deaths_of(here, reply) == 2)
        proxy.lose_answer_to(b'"false_deaths":{"')
        proxy.mend()
        await until(lambda: proxy.answers_lost and not worker._false_deaths)
    assert deaths_of(here, reply) == 1


async def test_repeated_submit_is_not_confirmed_until_a_replica_has_the_job(replicated):
    """From Redis 7.2 on, WAIT on a connection that has written nothing returns at once."""
    first, second = [await replicated.new_client(timeout=SECOND) for _ in range(2)]
    await asyncio.gather(first.models(), second.models())
    replicated.redis.replica.freeze()
    submits = []
    for client in (first, second):
        submits.append(replicated.start(client.submit("Hi", model=replicated.model, idempotency_key="k")))
        await until(lambda: "jobs" in replicated.key_names())
    done, _ = await asyncio.wait(submits, timeout=0.4)
    assert not done


async def test_write_whose_answer_was_lost_is_not_repeated(here):
    async with (
        Proxy(here.redis.port) as proxy,
        QueueRig(SimpleNamespace(url=f"redis://{HOST}:{proxy.port}")) as far,
    ):
        proxy.lose_answer_to(b"my prompt")
        reply = await far.submit("my prompt", model=here.model)
        job = await claim(await far.worker(model=here.model))
        await say(job, "a")
        proxy.lose_answer_to(b"my token")
        await say(job, "my token")
        await finish(job)
        assert proxy.answers_lost == 2
    assert text_of(await events_of(here.client.follow(reply.id))) == "amy token"
    assert (await here.status()).waiting == 0


@pytest.fixture
async def replicated():
    with RedisSentinel(down_after=0.5 * SECOND) as redis:
        async with QueueRig(redis) as site:
            yield site


async def test_failover_with_the_old_master_still_up_disturbs_nothing(replicated):
    await assert_reply_is_undisturbed_by(replicated, lambda: asyncio.to_thread(replicated.redis.fail_over))


async def test_failover_after_the_masters_death_disturbs_nothing(replicated):
    def kill_master():
        redis, old = replicated.redis, replicated.redis.master
        wait_for(lambda: redis.sentinel.call("SENTINEL SLAVES", redis.NAME)[0]["master-link-status"] == "ok")
        old.kill()
        wait_for(lambda: redis.master is not old)

    await assert_reply_is_undisturbed_by(replicated, lambda: asyncio.to_thread(kill_master))


async def test_fleet_carries_on_while_sentinel_is_down(replicated):
    async def lose_sentinel():
        master = replicated.redis.master
        replicated.redis.sentinel.kill()
        master.drop_connections()

    await assert_reply_is_undisturbed_by(replicated, lose_sentinel)


async def test_reader_is_reset_when_both_the_logs_end_and_its_worker_are_lost(here):
    worker, reply = await here.worker(), await here.submit()
    job, reader = await claim(worker), here.watch(reply)
    await say(job, "a")
    log = here.queue.log_key(reply.id)
    here.redis.call("COPY", log, "as the replica had it")
    await say(job, "b", "c")
    await reader.sees("abc")
    await here.kill(worker)
    here.redis.call("RENAME", "as the replica had it", log)

    heir = await claim(await here.worker())
    await say(heir, "X", "Y", "Z")
    await finish(heir, "aXYZ")
    await reader.final()
    assert (reader.text, reader.resets) == ("aXYZ", 1)


async def test_queue_follows_its_slot_to_another_server_of_the_cluster():
    def move_slot():
        source = cluster.master_of(site.queue.prefix + "jobs")
        target = next(server for server in cluster.servers if server is not source)
        slot, source_id, target_id = (
            site.queue.slot,
            source.call("CLUSTER", "MYID"),
            target.call("CLUSTER", "MYID"),
        )
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 100):
            source.call("MIGRATE", HOST, target.port, "", 0, 5000, "KEYS", *keys)
        for server in sorted(cluster.servers, key=lambda server: server is not target):
            server.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    with RedisCluster() as cluster:
        async with QueueRig(cluster) as site:
            await assert_reply_is_undisturbed_by(site, lambda: asyncio.to_thread(move_slot))


async def test_failover_in_a_cluster_disturbs_nothing():
    def kill_master():
        master = cluster.master_of(site.queue.prefix + "jobs")
        replica = cluster.add_replica(master)
        master.kill()
        replica.call("CLUSTER", "FAILOVER", "TAKEOVER")

    with RedisCluster() as cluster:
        async with QueueRig(cluster) as site:
            await assert_reply_is_undisturbed_by(site, lambda: asyncio.to_thread(kill_master))


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        (("maxmemory 1gb", "maxmemory-policy allkeys-lru"), True),
        (("maxmemory 1gb", "maxmemory-policy volatile-ttl"), True),
        (("maxmemory 1gb",), False),
        (("maxmemory-policy allkeys-lru",), False),
    ],
)
async def test_worker_warns_when_redis_may_evict(settings, warns, logs):
    with RedisServer(*settings) as redis:
        async with RedisCoordinator(redis.url, model="m"):
            assert any("maxmemory-policy" in line for line in logs) == warns


async def test_wrong_password_is_one_clear_line_and_the_key_option_mends_it():
    with RedisServer(password="right") as redis:
        for login in ("", ":wrong@"):
            url = f"redis://{login}{HOST}:{redis.port}"
            with pytest.raises(ConfigError, match="refused the password") as failure:
                await RedisCoordinator(url, model="m").__aenter__()
            assert "wrong" not in str(failure.value)
        async with RedisCoordinator(url, model="m", key="right") as worker:
            assert worker.connected


async def test_worker_stops_its_replies_when_it_is_locked_out(here):
    worker, _ = await here.worker(), await here.submit()
    job = await claim(worker)
    here.redis.call("ACL SETUSER", "default", "-evalsha")
    assert await soon(job.interrupted()) is Interruption.LOST
    with pytest.raises(ConfigError, match="permission"):
        await claim(worker)
