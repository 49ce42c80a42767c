"""Errors as plugins raise and subclass them."""

import pickle

import pytest

from worker.errors import InvalidRequest, Refusal, ReplyFailed, ToolError
from worker.protocol.state import ReplyState


class WithItsOwnField(ToolError):
    def __init__(self):
        super().__init__("No.")
        self.field = 7


class WithoutOurInit(Refusal):
    def __init__(self, message):
        pass


@pytest.mark.parametrize("error", [ToolError(ValueError("No.")), WithItsOwnField(), WithoutOurInit("No.")])
def test_any_way_to_make_an_error_gives_a_final_event(error):
    final = ReplyState("r").failure(error)
    assert (final.error, final.field, list(error.problems)) == ("No.", None, [(None, "No.")])


def test_an_error_keeps_its_field_on_its_way_to_the_caller():
    final = ReplyState("r").failure(pickle.loads(pickle.dumps(InvalidRequest("too low", field="top_k"))))
    raised = ReplyFailed(final.error, code=final.code, retryable=False, field=final.field)
    assert (str(raised), raised.field, raised.problems) == ("top_k: too low", "top_k", [("top_k", "too low")])
