"""A new API needs only its own `Api`. This one has named events and its own errors."""

import pytest

from tests.gateway.rig import CHAT, key
from worker.errors import BackendError
from worker.gateway import server
from worker.gateway.api import Api
from worker.gateway.apis.openai.request import ChatBody
from worker.gateway.sse import frame
from worker.protocol import ErrorResponse

KEY = key("acme")


class Changes:
    def frames(self, index, update):
        if isinstance(update.event, ErrorResponse):
            raise BackendError(update.event.error)
        return [frame({}, id=update.event.cursor, name=type(change).__name__) for change in update.changes]


async def create(context):
    return await context.answer(lambda given: (ChatBody.read(given).submission(), lambda *_: Changes()))


API = Api(
    {"/other": {"POST": create}},
    render_error=lambda failure: (failure.status, {"problem": failure.code}),
    error_event="error",
)


@pytest.fixture
async def other(rig, monkeypatch):
    monkeypatch.setitem(server.ROUTES, "/other", {"POST": API})
    await rig.new_gateway(keys=[KEY])
    return rig


async def test_an_api_has_its_own_event_names_and_errors(other):
    refused = await other.ask("POST", "/other", CHAT)
    asking, script = await other.begin("/other", CHAT | {"stream": True}, headers={"x-api-key": KEY.key})
    await script.say("One")
    await script.fail(BackendError("It broke."))
    lines = (await asking).text.splitlines()

    assert (refused.status, refused.json) == (401, {"problem": "invalid_api_key"})
    names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert names == ["ItemStarted", "Delta", "error"]
    assert sum(line.startswith("id: ") for line in lines) == 2
    assert lines[-2] == 'data: {"problem":"backend_error"}'
