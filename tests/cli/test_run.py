"""`chat-worker run` on a real Redis."""

import asyncio
import json
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.models import SMOLLM
from harness.processes import run_to_end, worker
from harness.tgi_server import TgiServer
from harness.waiting import soon, until
from worker import Client

HI = [{"role": "user", "content": "Hi"}]
LOREM = {"backend": "lorem", "backend_option": ["delay=0"]}


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


async def test_a_relay_waits_for_its_server_takes_its_model_and_never_imports_torch(redis):
    async with (
        TgiServer(model_id=SMOLLM, loading=True) as tgi,
        worker(
            coordinator=redis.url, backend_url=tgi.url + "/", wait=False, env={"PYTHONPROFILEIMPORTTIME": "1"}
        ) as process,
        Client(redis.url) as client,
    ):
        await process.listening()
        await process.says("Waiting up to")
        assert [(await process.get(route))[0] for route in ("/health", "/ready")] == [200, 503]
        tgi.loading = False
        await process.ready()
        final = await soon((await client.submit(HI, model=SMOLLM)).result())
        assert tgi.requests[0].inputs.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
        assert (final.text, final.usage.prompt_tokens) == (tgi.text_for(tgi.requests[0].inputs), 31)
        imported = {line.rpartition("|")[2].strip() for line in process.log.splitlines()}
        assert ("transformers" in imported, "torch" in imported) == (True, False)


async def test_32_jobs_all_stream_at_once(redis):
    async with (
        TgiServer(hold_after=1) as tgi,
        worker(coordinator=redis.url, backend_url=tgi.url, tokenizer="none", served_name="m", concurrency=32),
        Client(redis.url) as client,
    ):
        replies = [await client.submit(HI, model="m") for _ in range(32)]
        firsts = await soon(asyncio.gather(*(anext(aiter(reply)) for reply in replies)))
        assert all(event.text for event in firsts)
        assert tgi.open_streams == 32


async def test_metrics_json_logs_and_status_show_the_work(redis):
    options = {"coordinator": redis.url, "log_format": "json", "log_level": "debug", **LOREM}
    async with worker(**options) as process, Client(redis.url) as client:
        reply = await client.submit([{"role": "user", "content": "private"}], model="lorem", max_new_tokens=5)
        await soon(reply.result())
        failing = await client.submit(HI, model="lorem", watermark=True)
        await soon(anext(aiter(failing)))

        async def scrape():
            families = text_string_to_metric_families((await process.get("/metrics"))[1])
            samples = {
                (s.name.removeprefix("chat_worker_"), *s.labels.values()): s.value
                for f in families
                for s in f.samples
            }
            return samples["running_replies",] == 0 and samples

        samples = await until(scrape)
        assert samples["generated_tokens_total",] == 5
        assert samples["replies_total", "length"] == samples["errors_total", "unsupported_option"] == 1
        assert (
            samples["time_to_first_token_seconds_count",]
            == samples["time_between_tokens_seconds_count",]
            == 1
        )
        assert (samples["queue_wait_seconds_count",], samples["queue_ready_workers", "lorem"]) == (2, 1)

        lines = [json.loads(line) for line in process.log.splitlines()]
        assert {line.get("reply_id") for line in lines} == {None, reply.id, failing.id}
        assert "private" not in process.log

        status = await run_to_end("status", coordinator=redis.url)
        assert "lorem: 0 waiting, 0 running" in status.stdout
        assert f"0/16 slots  pid {process.pid}" in status.stdout
        [queue] = json.loads((await run_to_end("status", "--json", coordinator=redis.url)).stdout)
        assert queue["workers"][0]["activity"] == "ready"
        assert f"Joined the fleet as worker {queue['workers'][0]['id']}" in process.log


async def test_a_signal_during_start_up_ends_it_cleanly(redis):
    async with (
        TgiServer(loading=True) as tgi,
        worker(coordinator=redis.url, backend_url=tgi.url, wait=False) as process,
    ):
        await process.says("Waiting up to")
        process.signal(signal.SIGTERM)
        assert (await process.wait(), "Traceback" in process.log) == (0, False)


async def test_each_wrong_setting_is_one_line_and_a_non_zero_exit(redis, closed_port, tmp_path):
    async with TgiServer(key="right") as tgi:
        mistakes = [
            ({"coordinator": "rediss//s3cret@localhost"}, "URL is not valid"),
            ({"coordinator": f"redis://:s3cret@127.0.0.1:{closed_port}"}, "Cannot reach Redis"),
            ({"coordinator_key": "s3cret"}, "password"),
            ({"backend": "vlm"}, "no backend 'vlm'"),
            ({"backend": "tgi", "backend_url": "localhost"}, "URL"),
            (
                {"backend_url": f"http://me:s3cret@127.0.0.1:{closed_port}", "startup_timeout": 0.3},
                f"check --backend-url. The address is http://127.0.0.1:{closed_port}",
            ),
            ({"backend": "tgi", "backend_url": tgi.url, "backend_key": "s3cret"}, "--backend-key"),
            ({"backend_url": tgi.url, "backend_key": "right", "model": tmp_path / "absent"}, "Cannot load"),
            ({"model": tmp_path / "absent"}, "Cannot load"),
            ({**LOREM, "port": tgi.port}, "Cannot listen"),
            ({"concurrency": "many"}, "--concurrency"),
        ]
        outcomes = await asyncio.gather(
            *(
                run_to_end("run", **{"coordinator": redis.url, "log_level": "error", **flags})
                for flags, _ in mistakes
            )
        )
    for outcome, (_, words) in zip(outcomes, mistakes, strict=True):
        assert (outcome.returncode, outcome.stderr.count("\n")) == (2, 1), outcome.stderr
        assert words in outcome.stderr
        assert "s3cret" not in outcome.stderr
