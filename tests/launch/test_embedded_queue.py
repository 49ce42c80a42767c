import asyncio
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.waiting import soon, until
from worker import Client
from worker.errors import ConfigError
from worker.launch.embedded_queue import embedded_queue

OWNER = """
import asyncio, signal, sys
from worker.launch.embedded_queue import embedded_queue

async def main():
    async with embedded_queue() as url:
        signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
        print(url, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture(params=["redis-server", "fakeredis"])
def server_kind(request, monkeypatch, tmp_path):
    if request.param == "fakeredis":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed")
    return request.param


def folder_of(url):
    return Path(url.removeprefix("unix://")).parent


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def install_server(folder, monkeypatch, version):
    program = folder / "redis-server"
    program.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo v={version} || echo "Out of cheese"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


async def assert_takes_jobs(url):
    async with Client(url) as client:
        assert (await (await client.submit("Hi", model="m")).info()).state == "waiting"


async def test_queue_is_private_and_leaves_nothing_behind(server_kind):
    before = set(psutil.Process().children(recursive=True))
    async with embedded_queue() as url:
        await assert_takes_jobs(url)
        processes = set(psutil.Process().children(recursive=True)) - before
        assert any(each.name() == "redis-server" for each in processes) == (server_kind == "redis-server")
        assert not any(each.net_connections("inet") for each in processes)
        assert stat.S_IMODE(folder_of(url).stat().st_mode) == 0o700
    assert all(map(is_gone, processes))
    assert not folder_of(url).exists()


async def test_queue_outlives_ctrl_c_but_not_its_owner(server_kind):
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        url = (await soon(owner.stdout.readline())).decode().strip()
        processes = psutil.Process(owner.pid).children(recursive=True)
        os.killpg(owner.pid, signal.SIGINT)
        assert await soon(owner.stdout.readline()) == b"interrupted\n"
        await assert_takes_jobs(url)
    finally:
        owner.kill()
        await owner.wait()
    await until(lambda: all(map(is_gone, processes)) and not folder_of(url).exists())


async def test_server_that_is_too_old_is_passed_over(tmp_path, monkeypatch):
    install_server(tmp_path, monkeypatch, "6.2.0")
    async with embedded_queue() as url:
        await assert_takes_jobs(url)


async def test_server_that_cannot_start_is_quoted(tmp_path, monkeypatch):
    install_server(tmp_path, monkeypatch, "7.0.0")
    with pytest.raises(ConfigError, match=r"did not start\. Out of cheese"):
        async with embedded_queue():
            pass


async def test_without_any_server_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "fakeredis", None)
    with pytest.raises(ConfigError, match="pip install"):
        async with embedded_queue():
            pass
