"""The last release, in real processes. .ci/install-release installs it, and without that a test skips."""

import asyncio
import json
import re
import sys
import textwrap

import pytest

from harness.processes import clean_environment
from harness.waiting import soon
from tests.support.peers import PEERS

INSTALLED = PEERS / "release-3992224"
_PROGRAM = """
import asyncio, json, sys
import worker
from worker import *

async def main(client, given):
{body}

async def run(url, given):
    async with Client(url) as client:
        return await main(client, json.loads(given))

print(json.dumps([worker.__file__, asyncio.run(run(*sys.argv[1:]))]))
"""


def environment():
    """Makes a process import the release, and list its imports for `assert_runs_the_release`."""
    if not INSTALLED.is_dir():
        pytest.skip("the last release is not installed: run .ci/install-release in a clone with its history")
    return {"PYTHONPATH": str(INSTALLED), "PYTHONPROFILEIMPORTTIME": "1"}


def assert_runs_the_release(process):
    modules = set(re.findall(r"\| +(worker\.\w+)$", process.log, re.MULTILINE))
    assert "worker.tally" in modules
    assert "worker.queue" not in modules


async def with_released_client(url, body, given=None):
    """What the body of an async function returns, run under the release with its `client`, and `given`."""
    program = _PROGRAM.format(body=textwrap.indent(textwrap.dedent(body), "    "))
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-c",
        program,
        url,
        json.dumps(given),
        env=clean_environment({"PYTHONPATH": environment()["PYTHONPATH"]}),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await soon(process.communicate())
    finally:
        if process.returncode is None:
            process.kill()
    location, result = json.loads(output)
    assert location.startswith(str(INSTALLED))
    return result
