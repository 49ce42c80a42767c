import asyncio
from contextlib import asynccontextmanager

import pytest

from harness.waiting import DEADLINE, soon, until
from tests.support.replies import HANG, MemoryJob, Script, request, services
from worker.coordinators.base import Coordinator, Interruption
from worker.errors import BackendUnavailable, FatalError
from worker.protocol import Final
from worker.reply import runner as running
from worker.reply.runner import Runner


class Jobs(Coordinator):
    connected = True
    peer_is_ready = False
    pauses = 0

    def __init__(self, count, **options):
        self.all = [MemoryJob(request(), **options) for _ in range(count)]
        self.waiting = list(self.all)
        self.paused = self.draining = False

    async def claim(self):
        await until(lambda: self.draining or (self.waiting and not self.paused))
        return None if self.draining else self.waiting.pop(0)

    def drain(self):
        self.draining = True

    def pause(self):
        self.paused, self.pauses = True, self.pauses + 1

    def resume(self):
        self.paused = False


@asynccontextmanager
async def serving(jobs, backend, **options):
    options = {"concurrency": 2, "drain_timeout": 10 * DEADLINE, "grace": 0.01, **options}
    runner = Runner(jobs, await services(backend), **options)
    task = asyncio.create_task(runner.run())
    try:
        yield runner, task
    finally:
        task.cancel()
        await asyncio.wait([task])


def hanging(count):
    return Script(["a", "b"], faults=[(1, HANG)] * count)


async def test_it_claims_only_what_it_has_room_for():
    jobs, backend = Jobs(3), hanging(3)
    async with serving(jobs, backend):
        await until(lambda: backend.sent == 2)
        assert len(jobs.waiting) == 1
        jobs.all[0].interrupt(Interruption.CANCELLED)
        await until(lambda: backend.sent == 3)


async def test_one_jobs_fault_leaves_the_others_alone():
    jobs = Jobs(3)
    async with serving(jobs, Script(["a"], faults=[(0, ZeroDivisionError())])):
        await until(lambda: all(job.of(Final) for job in jobs.all))
    assert [job.final.text for job in jobs.all] == ["", "a", "a"]


async def test_it_pauses_while_the_backend_is_down(monkeypatch):
    monkeypatch.setattr(running, "PROBE_INTERVAL", 0.01)
    jobs, backend = Jobs(0), Script(["a"])
    async with serving(jobs, backend) as (runner, _):
        backend.down = BackendUnavailable("down")
        await until(lambda: jobs.paused)
        assert not runner.is_ready
        backend.down = None
        await until(lambda: runner.is_ready and not jobs.paused)


async def test_a_failing_reply_brings_the_probe_forward(monkeypatch):
    monkeypatch.setattr(running, "PROBE_INTERVAL", 10 * DEADLINE)
    jobs, backend = Jobs(1), Script(["a"], faults=[(0, BackendUnavailable("down"))])
    async with serving(jobs, backend):
        backend.down = BackendUnavailable("down")
        await until(lambda: jobs.paused)


async def test_a_drain_hands_over_what_outlasts_the_grace_period():
    jobs, backend = Jobs(3), hanging(2)
    async with serving(jobs, backend) as (runner, task):
        await until(lambda: backend.sent == 2)
        runner.drain()
        assert not runner.is_ready
        await soon(task)
    assert ([job.released for job in jobs.all], backend.open_streams) == ([True, True, False], 0)


async def test_a_drain_lets_replies_finish_within_the_grace_period():
    jobs, backend = Jobs(1), Script(["a"] * 500)
    async with serving(jobs, backend, grace=DEADLINE) as (runner, task):
        await until(lambda: backend.sent)
        runner.drain()
        await soon(task)
    assert jobs.all[0].final.text == "a" * 500


@pytest.mark.parametrize(("signals", "options"), [(1, {"drain_timeout": 0.05}), (2, {})])
async def test_what_cannot_be_handed_over_ends_at_the_timeout_or_a_second_signal(signals, options):
    jobs, backend = Jobs(1, can_reset=False), hanging(1)
    async with serving(jobs, backend, **options) as (runner, task):
        await until(lambda: backend.sent)
        for _ in range(signals):
            runner.drain()
        await soon(task)
    assert backend.open_streams == 0


async def test_a_fatal_error_stops_every_reply_and_is_raised():
    jobs, backend = Jobs(2), Script(["a", "b"], faults=[(1, HANG), (1, FatalError("device"))])
    async with serving(jobs, backend) as (_, task):
        with pytest.raises(FatalError):
            await soon(task)
    assert (backend.open_streams, [job.of(Final) for job in jobs.all]) == (0, [[], []])


async def test_one_failed_probe_moves_only_the_replies_that_fail(monkeypatch):
    monkeypatch.setattr(running, "PROBE_INTERVAL", 10 * DEADLINE)
    jobs, backend = Jobs(2), Script(["a", "b"], faults=[(1, HANG), (0, BackendUnavailable("down"))])
    jobs.peer_is_ready = True
    async with serving(jobs, backend):
        backend.down = BackendUnavailable("down")
        await until(lambda: backend.sent and any(job.released for job in jobs.all))
        assert [job.released for job in jobs.all] == [False, True]


@pytest.mark.parametrize("peer_is_ready", [True, False])
async def test_several_failed_probes_move_every_reply_if_a_peer_is_ready(monkeypatch, peer_is_ready):
    monkeypatch.setattr(running, "PROBE_INTERVAL", 0.001)
    jobs, backend = Jobs(1), hanging(1)
    jobs.peer_is_ready = peer_is_ready
    async with serving(jobs, backend):
        await until(lambda: backend.sent)
        backend.down = BackendUnavailable("down")
        await until(lambda: jobs.pauses > 2 * running.MAX_FAILED_PROBES)
        assert jobs.all[0].released == peer_is_ready


async def test_a_server_that_is_back_with_another_model_is_asked_nothing(monkeypatch, logs):
    monkeypatch.setattr(running, "PROBE_INTERVAL", 0.01)
    jobs, backend = Jobs(1), Script(["a", "b"], faults=[(1, BackendUnavailable("down"))])
    async with serving(jobs, backend) as (runner, _):
        backend.fingerprint = "another"
        await until(lambda: jobs.all[0].of(Final))
        assert (jobs.all[0].final.code, len(backend.requests), jobs.paused) == (
            "backend_unavailable",
            1,
            True,
        )
        assert sum("restart the worker" in line for line in logs) == 1
        backend.fingerprint = "script"
        await until(lambda: runner.is_ready and not jobs.paused)
