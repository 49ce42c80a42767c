"""`chat-worker status`: the queues in Redis, and their workers."""

import dataclasses
import json
from typing import Annotated

import typer

from worker.cli.flags import with_settings
from worker.client import Client
from worker.launch.process import run_async
from worker.queue.status import PartitionStatus, QueueStatus
from worker.settings import Settings, groups

_TIMEOUT = 5.0


@with_settings(groups.QueueSettings, old_names=True)
def status(
    settings: Settings, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show each queue, its workers, and the jobs that were given up for killing workers."""
    queues = run_async(_read(settings), settings)
    if as_json:
        print(json.dumps([dataclasses.asdict(queue) for queue in queues], indent=2))
    else:
        print("\n\n".join(map(_describe, queues)) or "No queue has workers or jobs.")


async def _read(settings: Settings) -> list[QueueStatus]:
    async with Client(settings.redis_url(), password=settings.coordinator_key, timeout=_TIMEOUT) as client:
        return await client.status()


def _describe(queue: QueueStatus) -> str:
    lines = [f"{queue.model}: {queue.waiting} waiting, {queue.running} running"]
    if queue.paused:
        lines[0] += f", {queue.paused} paused"
    lines += map(_describe_partition, queue.partitions)
    if not queue.partitions:
        lines.append(f"  jobs key  {queue.jobs_key}")
    for worker in queue.workers:
        load = f"{worker.activity:8}  {worker.running}/{worker.slots} slots"
        tools = f"  tools: {', '.join(worker.tools)}" if worker.tools else ""
        lines.append(f"  worker    {worker.id}  {load}  pid {worker.pid} on {worker.host}{tools}")
    if not queue.workers:
        lines.append("  no workers")
    lines += [f"  poisoned  {reply_id}" for reply_id in queue.poisoned]
    return "\n".join(lines)


def _describe_partition(partition: PartitionStatus) -> str:
    jobs = f"{partition.waiting} waiting, {partition.running} running"
    state = "its shard is down" if partition.is_down else jobs
    return f"  jobs key  {partition.jobs_key}  {state}{', retired' if partition.is_retired else ''}"
