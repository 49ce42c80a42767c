"""A Redis that lacks or denies something, as managed services do."""

import asyncio
import re
from contextlib import aclosing, nullcontext
from importlib.resources import files
from types import SimpleNamespace

import pytest
import trustme

from harness.processes import ROOT, run_to_end
from harness.redis_servers import HOST, RedisCluster, RedisSentinel, RedisServer, free_port
from harness.waiting import DEADLINE, soon, until
from tests.support.queues import QueueRig, claim, finish, say, text_of, token
from worker import Client
from worker.coordinators.base import Slots
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.errors import ConfigError, QueueUnavailable
from worker.queue import checks


def documented_acl():
    [block] = re.findall(r"```text\n(ACL SETUSER .*?)```", (ROOT / "docs/redis.md").read_text(), re.DOTALL)
    return block.split()


def as_user(redis, *rules, url=None):
    """The server, as the documented user sees it after these further rules."""
    for server in getattr(redis, "servers", [redis]):
        server.call(*documented_acl(), *rules)
    return SimpleNamespace(url=(url or redis.url).replace("://", "://chat-worker:PASSWORD@"))


async def start_worker(url):
    async with RedisCoordinator(url, model="m"):
        pass


def test_every_command_of_the_scripts_is_checked_and_in_the_documented_acl():
    source = "".join(script.read_text() for script in (files("worker.queue") / "lua").iterdir())
    used = set(re.findall(r"redis\.p?call\(\s*'(\w+)'", source))
    listed = f"{checks.IN_SCRIPTS}, {checks.ONLY_FOR_CLIENTS_IN_SCRIPTS}"
    assert {command.split()[0] for command in listed.split(",")} == used
    assert used <= {rule[1:].partition("|")[0].upper() for rule in documented_acl()}


@pytest.mark.parametrize("deployment", [RedisServer, RedisSentinel, RedisCluster])
async def test_the_documented_acl_is_enough(deployment, logs):
    with deployment() as redis:
        async with QueueRig(as_user(redis)) as site:
            first = await site.worker()
            reply, other = await site.client.submit_copies("Hi", model=site.model, copies=2, deadline=600)
            await site.client.cancel(other.id)
            reader = site.watch(reply)
            await say(await claim(first), "a")
            await site.kill(first)
            await finish(await claim(await site.worker()), "a")
            assert (await reader.final()).text == text_of(await reply.snapshot()) == "a"
            await site.client.cancel((await site.submit()).id)
            async with aclosing(site.client.finished("store")) as feed:
                assert [(await soon(anext(feed))).id for _ in range(2)] == [other.id, reply.id]
            await site.client.delete(reply.id)
            assert [status.model for status in await site.client.status()] == await site.client.models()
        denied = [
            entry for server in getattr(redis, "servers", [redis]) for entry in server.call("ACL", "LOG")
        ]
    assert [entry for entry in denied if "client" not in entry[entry.index("object") + 1]] == []
    assert not [line for line in logs if line.startswith("WARNING Redis")]


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        (["-time"], "TIME"),
        (["-pubsub"], "PUBSUB"),
        (["-xadd", "-hsetnx"], "HSETNX, XADD"),
        (["-ssubscribe"], "ssubscribe"),
        (["-eval"], "eval"),
        (["resetchannels", "&cw1:{*"], "PUBLISH cw1:queues"),
        (["resetchannels"], "SPUBLISH"),
        (["resetkeys"], "keys?"),
    ],
)
async def test_a_denied_command_is_named_at_start(redis, rules, named):
    with pytest.raises(ConfigError, match=named):
        await start_worker(as_user(redis, *rules).url)
    assert redis.keys() == []


@pytest.mark.parametrize("command", ["SPUBLISH", "SSUBSCRIBE", "TIME"])
async def test_a_missing_command_is_named_at_start(command):
    with RedisServer(f'rename-command {command} ""') as redis, pytest.raises(ConfigError, match=command):
        await start_worker(redis.url)


async def test_doctor_names_a_denied_command(redis):
    outcome = await run_to_end("doctor", coordinator=as_user(redis, "-time").url, backend="lorem")
    assert outcome.returncode != 0
    assert "Redis refuses TIME" in outcome.stdout


async def test_a_client_is_told_of_a_denied_command_and_does_not_wait_it_out(redis):
    async with Client(as_user(redis, "-time").url, timeout=3600) as client:
        with pytest.raises(ConfigError, match="permission"):
            await soon(client.submit("Hi", model="m"))


@pytest.mark.parametrize(("rule", "warning"), [("-info", "no INFO"), ("-xack", "XACK .* clients")])
async def test_what_a_worker_can_do_without_is_a_warning(redis, logs, rule, warning):
    await start_worker(as_user(redis, rule).url)
    assert [line for line in logs if re.search(warning, line)]


async def test_a_cluster_is_found_without_info():
    with RedisCluster() as cluster:
        async with Client(as_user(cluster, "-info", url=cluster.servers[0].url).url) as client:
            for model in "abcdef":
                await soon(client.submit("Hi", model=model))
        assert all(server.keys() for server in cluster.servers)


async def test_without_wait_nothing_is_queued_where_there_is_a_replica():
    with RedisSentinel() as redis:
        url = as_user(redis, "-wait").url
        with pytest.raises(ConfigError, match="WAIT"):
            await start_worker(url)
        async with Client(url) as client:
            with pytest.raises(ConfigError, match="wait"):
                await client.submit("Hi", model="m")
            assert redis.keys("*jobs") == []


async def test_a_reply_is_listed_as_finished_though_the_notice_of_that_is_denied(here):
    async with QueueRig(as_user(here.redis)) as site:
        reply, job = await site.running()
        here.redis.call("ACL", "SETUSER", "chat-worker", "-publish")
        await finish(job, "fine")
        async with aclosing(site.client.finished("store", models=[site.model])) as feed:
            assert (await soon(anext(feed))).final == await reply.result()


async def test_no_write_has_more_arguments_than_a_serverless_redis_takes(here):
    worker = await here.worker()
    replies = [
        reply
        for _ in range(5)
        for reply in await here.client.submit_copies("Hi", model=here.model, copies=100)
    ]
    jobs = [await soon(worker.claim_within(Slots(500))) for _ in replies]
    trips, run = [], worker._servers.run_each

    def measure(name, queue, calls, **options):
        trips.append([3 + len(keys) + len(arguments) for keys, arguments in calls])
        return run(name, queue, calls, **options)

    worker._servers.run_each = measure
    for job in jobs:
        for _ in range(1000 if job is jobs[0] else 10):
            await job.send(token(job, "a"))
    await asyncio.gather(*map(finish, jobs))
    assert 3000 < max(map(max, trips)) < 4000
    assert max(map(len, trips)) == 2
    assert len(await here.client.follow(jobs[0].request.id).snapshot()) == 1001


@pytest.mark.parametrize(("name", "is_trusted"), [("localhost", True), ("other.example", False)])
async def test_a_clusters_certificate_may_have_only_the_name_in_the_url(tmp_path, name, is_trusted):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls = [f"tls-{part}-file {tmp_path}/server.pem" for part in ("cert", "key")]
    tls += [
        f"tls-port {port}",
        "tls-auth-clients no",
        "tls-cluster yes",
        f"tls-ca-cert-file {tmp_path}/ca.pem",
    ]
    with RedisServer(
        "cluster-enabled yes", "cluster-port {spare_port}", f"cluster-announce-ip {HOST}", *tls
    ) as redis:
        redis.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await until(lambda: "cluster_state:ok" in redis.call("CLUSTER", "INFO"))
        url = f"rediss+cluster://localhost:{port}?ssl_ca_certs={tmp_path}/ca.pem"
        async with Client(url, timeout=DEADLINE if is_trusted else 0.5) as client:
            with nullcontext() if is_trusted else pytest.raises(QueueUnavailable):
                await client.submit("Hi", model="m")
                assert [node.endpoint for _, node in client._servers._masters] == [(HOST, port)]
