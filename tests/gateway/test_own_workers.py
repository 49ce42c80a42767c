"""Who may kill which worker."""

import os

import pytest

from tests.gateway.rig import bearer, key
from worker.gateway.own_workers import is_from_this_machine


class Supervisor:
    """Claims these pids, and only notes a kill. The rig's workers all have the pid of the test."""

    def __init__(self, *pids):
        self.pids, self.killed = set(pids), []

    def kill(self, pid):
        self.killed.append(pid)


async def try_to_kill(rig, **headers):
    """Whether the fleet offers its worker for killing, and the status of an attempt."""
    offered = (await rig.ask("GET", "/v1/fleet", headers=headers)).json.get("killable")
    answer = await rig.ask("DELETE", f"/v1/fleet/workers/{rig.worker.worker_id}", headers=headers)
    return offered == [rig.worker.worker_id], answer.status


async def test_only_an_operator_kills(rig):
    tenant, operator, supervisor = key("acme"), key("ops", operator=True), Supervisor(os.getpid())
    await rig.new_gateway(keys=[tenant, operator], supervisor=supervisor)
    assert (await try_to_kill(rig, **bearer(tenant)), supervisor.killed) == ((False, 403), [])
    assert (await try_to_kill(rig, **bearer(operator)), supervisor.killed) == ((True, 200), [os.getpid()])


async def test_a_plain_gateway_kills_nobody_and_up_only_its_own(rig):
    assert await try_to_kill(rig) == (False, 403)
    await rig.new_gateway(supervisor=(supervisor := Supervisor(os.getpid() + 1)))
    assert (await try_to_kill(rig), supervisor.killed) == ((False, 404), [])


async def test_nobody_kills_through_a_proxy_or_from_another_site(rig):
    supervisor = Supervisor(os.getpid())
    await rig.new_gateway(supervisor=supervisor, allowed_host=["chat.test"], cors_origin=["*"])
    for headers in ({"Host": "chat.test"}, {"X-Forwarded-For": "192.0.2.1"}, {"Origin": "https://site.test"}):
        assert await try_to_kill(rig, **headers) == (False, 403), headers
    assert not supervisor.killed
    assert await try_to_kill(rig, Origin=rig.url) == (True, 200)


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [("127.0.0.1", True), ("::1", True), ("localhost", True), ("0.0.0.0", False), ("::", False)],
)
def test_a_gateway_that_listens_beyond_loopback_kills_nobody(host, is_allowed):
    assert is_from_this_machine(host, {"Host": "localhost:8000"}) is is_allowed
