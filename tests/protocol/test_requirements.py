import json

import pytest

from tests.support.replies import request
from worker.protocol import (
    GeneratedTextResponse,
    Message,
    RewrittenPromptResponse,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    UncheckedCall,
    decode_event,
    encode_event,
    requirements,
)

IMAGE = {"type": "image", "media_type": "image/png", "data": "aGk="}
SIGNED = ToolCall(id="c", name="n", server_data={"signature": 2**64 - 1})
THOUGHTFUL = Message(role="assistant", content="", reasoning="Hm", tool_calls=[SIGNED])


@pytest.mark.parametrize(
    ("message", "required"),
    [
        ({"role": "user", "content": "Hi", "reasoning": "", "parts": []}, set()),
        ({"role": "user", "parts": [{"type": "text", "text": "Hi"}]}, set()),
        ({"role": "user", "parts": [IMAGE]}, {"field:parts", "media:image"}),
        (THOUGHTFUL, {"field:reasoning", "field:server_data"}),
    ],
)
def test_a_job_requires_only_what_it_uses(message, required):
    job = request([message], plugins=["clock"], temperature=0.5)
    assert requirements.of_request(job) == required | {"tool:clock"}
    assert (
        requirements.of_event(RewrittenPromptResponse(request_id="r", hook="h", input=job.input)) == required
    )
    assert required <= requirements.met_by_worker([], ["image"])


@pytest.mark.parametrize(
    ("call", "is_new"), [({}, False), ({"id": "c"}, True), ({"server_data": {"a": 1}}, True)]
)
def test_a_pass_with_calls_that_the_release_would_misread_requires_a_later_worker(call, is_new):
    calls = (UncheckedCall(name="n", arguments="", **call),)
    required = requirements.of_event(
        TokenResponse(request_id="r", text="", finish_reason="tool_calls", calls=calls)
    )
    assert bool(required) == is_new
    assert required <= requirements.met_by_worker([])


@pytest.mark.parametrize(
    "event",
    [
        ToolCallResponse(request_id="r", call=SIGNED),
        RewrittenPromptResponse(request_id="r", hook="h", input=[THOUGHTFUL]),
        GeneratedTextResponse(
            request_id="r", finish_reason="tool_calls", steps=(THOUGHTFUL,), tool_calls=(SIGNED,)
        ),
    ],
    ids=lambda event: event.type,
)
def test_added_fields_are_stored_where_the_release_does_not_look(event):
    stored = json.loads(payload := encode_event(event))
    del stored["full"]
    assert not any(name in json.dumps(stored) for name in ("reasoning", "server_data"))
    assert decode_event(event.type, payload, "r") == event
