import asyncio
import re
import subprocess
import sys
import textwrap

from harness import processes
from harness.waiting import soon


async def test_examples_of_the_python_api_run(redis):
    page = (processes.ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    program, *fragments = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    inside = textwrap.indent("".join(fragments), " " * 8)
    program = program.replace("\n\nasyncio.run(", f"{inside}\nasyncio.run(").replace(
        "redis://localhost", redis.url
    )
    async with processes.worker(
        coordinator=redis.url, backend="lorem", served_name="demo", backend_option=["delay=0.01"]
    ):
        example = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=subprocess.PIPE)
        try:
            output = (await soon(example.communicate()))[0].decode()
        finally:
            if example.returncode is None:
                example.kill()
    assert example.returncode == 0
    for line in ("\nlength, 16 tokens\n", "\ngenerated_text\n", " {'row': 7} "):
        assert line in output
