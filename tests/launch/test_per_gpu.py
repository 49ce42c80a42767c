"""`--per-gpu`, with the engines on the CPU in place of the two GPUs that are listed."""

import signal

import psutil

from harness.models import DISTILGPT2
from harness.processes import START_DEADLINE, worker
from harness.waiting import until


async def test_each_listed_gpu_gets_a_worker_behind_one_set_of_probes(redis):
    options = {
        "coordinator": redis.url,
        "model": DISTILGPT2,
        "device": "cpu",
        "threads": 1,
        "kv_memory": "64MB",
    }
    async with worker(per_gpu=True, env={"CUDA_VISIBLE_DEVICES": "3,5"}, **options) as process:

        async def both_report():
            page = (await process.get("/metrics"))[1]
            return all(f'chat_worker_slots{{gpu="{gpu}"}} 16.0' in page for gpu in (3, 5)) and page

        page = await until(both_report, deadline=START_DEADLINE)
        assert page.count("# TYPE chat_worker_slots ") == 1
        children = psutil.Process(process.pid).children()
        assert sorted(child.environ()["CUDA_VISIBLE_DEVICES"] for child in children) == ["3", "5"]
        process.signal(signal.SIGTERM)
        assert await process.wait() == 0
        assert not any(child.is_running() for child in children)
