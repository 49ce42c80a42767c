"""The Compose files and the Kubernetes manifests, against their schemas and against the program."""

import re
import signal
from contextlib import asynccontextmanager

import aiohttp
import kubernetes_validate
import pytest
import typer.main

from harness.processes import ROOT, clean_environment, command
from harness.redis_servers import RedisServer
from harness.waiting import until
from tests.deploy.fleets import (
    DEPLOY,
    FLEETS,
    GATEWAY_KEY,
    MANUAL,
    MONITORING_PAGE,
    SECRET,
    container_of,
    manifest,
    manifests,
    pod_of,
)
from tests.deploy.programs import find, output_of
from worker import Client
from worker.cli.app import build_app
from worker.coordinators.redis.coordinator import FLUSH_TIMEOUT, LEAVE_TIMEOUT
from worker.launch.model import runs_locally
from worker.queue.connection.address import RedisAddress
from worker.queue.layout import Queue
from worker.settings import Settings, load_settings

every_fleet = pytest.mark.parametrize("fleet", FLEETS)


def settings_of(container):
    """Raises for a flag or a variable that is no setting, and for a bad value."""
    name, *arguments = container.arguments
    flags = typer.main.get_command(build_app()).commands[name].make_context(name, arguments).params
    given = {name: value for name, value in flags.items() if value and name in Settings.model_fields}
    return load_settings(given, container.environment, old_names=name == "run")


def redis_of(fleet):
    """A real Redis with the fleet's options."""
    words = container_of(fleet, "redis").arguments[1:]
    options = {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    return RedisServer(*map(" ".join, options.items()), password=options.get("requirepass"))


@asynccontextmanager
async def running(container, redis, folder, **flags):
    """The container's command with its variables and files, moved to loopback."""
    variables = {name: value for name, value in container.environment.items() if name.startswith("CHAT_")}
    for path, content in container.files.items():
        (copy := folder / path.replace("/", "_")).write_text(content)
        variables = {name: str(copy) if value == path else value for name, value in variables.items()}
    address = {"coordinator": f"redis://127.0.0.1:{redis.port}", "host": "127.0.0.1", "port": 0}
    async with command(*container.arguments, env=variables, **address, **flags) as process:
        await process.listening()
        yield process


@every_fleet
def test_every_setting_loads_and_the_parts_agree(fleet):
    containers = [container_of(fleet, name) for name in ("gateway", "worker")]
    gateway, worker = map(settings_of, containers)
    assert gateway.model == worker.model is not None
    assert gateway.keys_file in containers[0].files
    for container, settings in zip(containers, (gateway, worker), strict=True):
        assert RedisAddress.parse(settings.coordinator).seeds == (("redis", 6379),)
        assert (settings.host, set(container.ports) - {settings.port}) == ("0.0.0.0", set())
    # Only the image with torch sets it.
    assert runs_locally(worker) == worker.per_gpu == (fleet != "compose-tgi")


@every_fleet
def test_a_stopping_container_has_time_to_drain(fleet):
    gateway, worker = (container_of(fleet, name) for name in ("gateway", "worker"))
    assert worker.grace > settings_of(worker).drain_timeout + FLUSH_TIMEOUT + LEAVE_TIMEOUT
    assert gateway.grace > settings_of(gateway).shutdown_timeout + 5


@pytest.mark.parametrize("fleet", ["compose", "kubernetes"])
async def test_a_job_waits_without_workers_and_the_autoscaler_counts_it_until_it_ends(fleet, tmp_path):
    watched = manifest("ScaledObject", "worker")["spec"]["triggers"][0]["metadata"]["listName"]
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    with redis_of(fleet) as redis:
        assert (redis.info("persistence")["aof_enabled"], redis.info("memory")["maxmemory_policy"]) == (
            1,
            "noeviction",
        )
        async with (
            running(container_of(fleet, "gateway"), redis, tmp_path) as gateway,
            aiohttp.ClientSession(gateway.url, headers={"Authorization": f"Bearer {GATEWAY_KEY}"}) as http,
            Client(redis.url) as client,
        ):
            assert redis.call("EXISTS", watched) == 0
            async with http.post("/v1/replies", json=body, raise_for_status=True) as response:
                reply_id = (await response.json())["id"]
            [queue] = await client.status()
            assert (queue.jobs_key, queue.waiting, redis.call("HLEN", watched)) == (watched, 1, 1)

            slow = {"backend": "lorem", "backend_option": ["words=1000"]}
            async with running(container_of(fleet, "worker"), redis, tmp_path, **slow) as worker:
                await worker.ready()

                async def is_running():
                    return (await client.status())[0].running

                await until(is_running)
                assert redis.call("HLEN", watched) == 1
                await client.cancel(reply_id)
                await until(lambda: redis.call("EXISTS", watched) == 0)

                for name, process in {"gateway": gateway, "worker": worker}.items():
                    [spec] = pod_of(name)["spec"]["containers"]
                    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                        assert (await process.get(spec[probe]["httpGet"]["path"]))[0] == 200
                    process.signal(signal.SIGTERM)
                    assert await process.wait() == 0


async def test_a_job_that_no_worker_can_take_leaves_the_autoscalers_count(tmp_path):
    watched = manifest("ScaledObject", "worker")["spec"]["triggers"][0]["metadata"]["listName"]
    gateway_container, worker_container = (container_of("kubernetes", name) for name in ("gateway", "worker"))
    assert settings_of(gateway_container).default_deadline == 1800
    body = {"messages": [{"role": "user", "content": "Hi"}], "plugins": ["absent"]}
    with redis_of("kubernetes") as redis:
        async with (
            running(gateway_container, redis, tmp_path, default_deadline=2) as gateway,
            aiohttp.ClientSession(gateway.url, headers={"Authorization": f"Bearer {GATEWAY_KEY}"}) as http,
        ):
            # With no worker up, the gateway cannot know that the tool does not exist.
            async with http.post("/v1/replies", json=body, raise_for_status=True) as response:
                reply_id = (await response.json())["id"]
            assert redis.call("HLEN", watched) == 1
            async with running(worker_container, redis, tmp_path, backend="lorem"):
                await until(lambda: redis.call("HLEN", watched) == 0)  # though nobody reads the reply
            async with http.get(f"/v1/replies/{reply_id}") as response:
                assert (await response.json())["error"]["code"] == "deadline_exceeded"


def test_the_probe_of_redis_passes_only_with_its_password():
    [spec] = pod_of("redis")["spec"]["containers"]
    program, *arguments = spec["readinessProbe"]["exec"]["command"]
    with redis_of("kubernetes") as redis:
        probe = (find(program), "-h", "127.0.0.1", "-p", redis.port, *arguments)
        variables = container_of("kubernetes", "redis").environment
        assert output_of(*probe, env=clean_environment(variables)) == "PONG\n"
        with pytest.raises(AssertionError, match="NOAUTH"):
            output_of(*probe)


@pytest.mark.parametrize("version", ["1.30", "1.36"])
def test_the_manifests_fit_the_schemas_of_kubernetes(version):
    built_in = [item for item in manifests() if not item["apiVersion"].startswith("keda.sh/")]
    assert {kubernetes_validate.validate(item, version, strict=True) for item in built_in} == {version}


def test_selectors_and_named_ports_find_their_pods():
    for item in manifests():
        if selector := item.get("spec", {}).get("selector"):
            labels = selector.get("matchLabels", selector).items()
            pods = [
                name
                for name in ("redis", "gateway", "worker")
                if labels <= pod_of(name)["metadata"]["labels"].items()
            ]
            assert pods == [item["metadata"]["name"]]
            [spec] = pod_of(pods[0])["spec"]["containers"]
            named = [port["targetPort"] for port in item["spec"].get("ports", [])]
            named += [
                probe["httpGet"]["port"]
                for probe in spec.values()
                if isinstance(probe, dict) and "httpGet" in probe
            ]
            assert set(named) <= {port["name"] for port in spec["ports"]}


def test_keda_scales_the_workers_from_zero_on_their_own_queue():
    scaled = manifest("ScaledObject", "worker")["spec"]
    [trigger] = scaled["triggers"]
    worker = settings_of(container_of("kubernetes", "worker"))
    assert (
        trigger["metadata"]["listName"] == Queue.of_model(worker.served_name or worker.model).prefix + "jobs"
    )
    assert 0 < int(trigger["metadata"]["listLength"]) <= worker.concurrency
    assert scaled["minReplicaCount"] == 0
    assert "replicas" not in manifest("Deployment", scaled["scaleTargetRef"]["name"])["spec"]

    service = manifest("Service", "redis")
    address = "{name}.{namespace}.svc:{port}".format(
        **service["metadata"], port=service["spec"]["ports"][0]["port"]
    )
    assert trigger["metadata"]["address"] == address
    [login] = manifest("TriggerAuthentication", trigger["authenticationRef"]["name"])["spec"][
        "secretTargetRef"
    ]
    assert (login["parameter"], SECRET[login["key"]]) == ("password", worker.coordinator_key)


def test_every_idle_worker_is_kept_as_long_as_the_last_one():
    scaled = manifest("ScaledObject", "worker")["spec"]
    behavior = scaled["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
    assert behavior["scaleDown"]["stabilizationWindowSeconds"] == scaled["cooldownPeriod"]
    # KEDA hands this part to an autoscaler as it is, so that schema checks it.
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "worker"}
    autoscaler = {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": "a"},
    }
    autoscaler["spec"] = {"scaleTargetRef": target, "maxReplicas": 8, "behavior": behavior}
    kubernetes_validate.validate(autoscaler, "1.30", strict=True)


def test_a_worker_requests_the_disk_for_its_model():
    [container] = pod_of("worker")["spec"]["containers"]
    requested = container["resources"]["requests"]["ephemeral-storage"]
    assert f"requests {requested.removesuffix('Gi')} GiB of ephemeral storage" in MANUAL.read_text()


def test_the_manual_and_the_comments_name_only_real_settings():
    paths = [MANUAL, MONITORING_PAGE, ROOT / "Dockerfile", *DEPLOY.rglob("*.yaml")]
    text = "".join(path.read_text() for path in paths)
    names = set(map(str.lower, re.findall(r"CHAT_WORKER_(\w+)", text)))
    names |= {flag.replace("-", "_") for flag in re.findall(r"(?:`|(?:aise|ower|needs|'s) )--([\w-]+)", text)}
    assert names - Settings.model_fields.keys() == {"json"}


def test_the_manual_creates_the_secret_that_the_manifests_read():
    created = re.findall(r"--from-\w+=([\w.-]+)", MANUAL.read_text())
    assert sorted(created) == sorted(SECRET)
