"""The README's fleet, as written, with our own Redis and model server in place of the ones that it names."""

import asyncio
import re
import shlex
import sys

from harness.models import SMOLLM
from harness.processes import ROOT, command
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer, says
from harness.waiting import soon


async def test_the_fleet_and_its_client_run():
    with RedisServer() as redis:
        async with TgiServer(model_id=SMOLLM, generate=says("Hello", " there")) as tgi:
            page = (ROOT / "README.md").read_text().replace("redis://localhost", redis.url)
            page = page.replace("http://gpu-1:8000", tgi.url)
            run, gateway = map(shlex.split, re.findall(r"^chat-worker (.*)", page, re.MULTILINE))
            [program] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
            async with command(*run, port=0) as worker, command(*gateway, port=0) as front:
                await asyncio.gather(worker.ready(), front.listening())
                assert '"chat"' in (await front.get("/v1/models"))[1]
                client = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=-1)
                assert (await soon(client.communicate()))[0] == b"Hello there"
