"""The time from exec to ready, of today's worker against the last release's, with the model in the cache."""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import processes
from harness.models import SMOLLM
from harness.redis_servers import RedisServer

RELEASE = "release-3992224"
_INSTALLED = processes.ROOT / ".peers" / RELEASE
_BUILT = processes.ROOT / "build" / RELEASE


def release_with_kernel() -> Path:
    """A copy of the installed release with its kernel built, so that both sides take the native path."""
    if not _INSTALLED.is_dir():
        raise SystemExit("The last release is not installed. Run .ci/install-release.")
    shutil.copytree(_INSTALLED, _BUILT, dirs_exist_ok=True)
    subprocess.run([sys.executable, _BUILT / "worker/backends/local/native/build.py"], check=True)
    return _BUILT


async def seconds_to_ready(tree: Path, redis_url: str, threads: int) -> float:
    settings = {"coordinator": redis_url, "model": SMOLLM, "device": "cpu", "threads": threads}
    # An installed package has its bytecode, so both trees have to be allowed to keep theirs.
    environment = {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    async with processes.worker(env=environment, **settings) as process:
        elapsed = time.perf_counter() - start
        if "bfloat16 on the native" not in process.log:
            raise SystemExit(f"The worker in {tree} is not on the native path:\n{process.log}")
    return elapsed


async def compare_starts(threads: int, rounds: int) -> None:
    trees = {"today": processes.ROOT, RELEASE: release_with_kernel()}
    times: dict[str, list[float]] = {name: [] for name in trees}
    with RedisServer() as redis:
        for number in range(1 + rounds):
            for name in list(trees)[:: -1 if number % 2 else 1]:
                times[name].append(await seconds_to_ready(trees[name], redis.url, threads))
    # The first round fills the caches: the hub's, the system's and Python's.
    ours, theirs = (each[1:] for each in times.values())
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(
        f"  exec to ready: {statistics.median(ours):.2f} s, against {statistics.median(theirs):.2f} s for "
        f"{RELEASE}, {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
