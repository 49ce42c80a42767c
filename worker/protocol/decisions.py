"""A user's decisions about a reply's requests, and the rules by which one is taken or refused. No I/O.

Only the worker that holds a job can write to its log, and a decision can come at any time. So it is kept
beside the log, under its request's number, until a worker logs it and acts on it.
"""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, cast, get_args

from pydantic import Field, JsonValue, ValidationError, model_validator
from pydantic_core import from_json, to_json

from worker.errors import CallNotFound, DecisionConflict, InvalidRequest, ReplyEnded
from worker.protocol.events import ApprovalRequest, InputRequest, Outcome, UserRequest
from worker.protocol.state import Asked, ReplyState
from worker.protocol.values import JsonObject, StoredModel

RequestType = Literal["approval_request", "input_request"]
REQUEST_TYPES: tuple[RequestType, ...] = get_args(RequestType)
MAX_REASON_CHARS = 4096
MAX_DECISION_BYTES = 2**20
"""For the arguments, reasons and answers of one reply together, which Redis has to parse at each pause."""
_MAX_PROBLEM_CHARS = 400
_EARLIER_OUTCOMES: dict[Outcome, str] = {
    "approved": "The call was approved already, and the first decision stands.",
    "denied": "The call was denied already, and the first decision stands.",
    "answered": "The question was answered already, and the first answer stands.",
    "timed_out": "Nobody decided in time, so the call was denied.",
    "over_limit": "The tenant had too many paused replies, so the call was denied.",
}


class Decision(StoredModel):
    """What was decided about one request. The fields are those of `DecisionResponse`."""

    outcome: Outcome
    arguments: JsonObject | None = None
    reason: str = Field("", max_length=MAX_REASON_CHARS)
    answer: JsonValue = None

    @classmethod
    def read(cls, outcome: Outcome, **given: Any) -> Self:
        """A decision from a caller's values, of which `None` is absent. Raises `InvalidRequest`."""
        fields = {name: value for name, value in given.items() if value is not None}
        try:
            return cls(outcome=outcome, **fields)
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        """Refuses NaN, lone surrogates, and nesting too deep to be read back inside an event."""
        given = [[self.arguments, self.answer]]
        from_json(to_json(given), allow_inf_nan=False)
        return self

    @property
    def size(self) -> int:
        """How many bytes of the user's it holds."""
        return sum(len(to_json(value)) for value in (self.arguments, self.reason, self.answer) if value)


class Choice(NamedTuple):
    """A decision as a caller sends it."""

    call_id: str
    decision: Decision
    cursor: str | None = None
    """That of the request's event. Without it, the call's latest request of the right kind is meant."""


class Requests:
    """A reply's requests to its user: those in its log, and the decisions about them by their numbers."""

    def __init__(self, state: ReplyState, decisions: Mapping[int, Decision], *, has_ended: bool) -> None:
        self.state, self.decisions, self._has_ended = state, decisions, has_ended

    @property
    def pending(self) -> list[UserRequest]:
        """Those that still wait for a decision."""
        waiting = [] if self._has_ended else self.state.pending
        return [asked.request for asked in waiting if asked.number not in self.decisions]

    def accept(self, choice: Choice) -> Asked | None:
        """The request that the choice decides, or `None` if it repeats an earlier one. This can block.

        Raises `CallNotFound`, `ReplyEnded`, `DecisionConflict` or `InvalidRequest`.
        """
        asked, decision = self._find(choice), choice.decision
        if (earlier := self.decisions.get(asked.number)) is not None:
            if _effect(earlier, asked.request) != _effect(decision, asked.request):
                raise DecisionConflict(_EARLIER_OUTCOMES[earlier.outcome])
            return None
        if self._has_ended:
            raise ReplyEnded
        if decision.size and sum(it.size for it in (decision, *self.decisions.values())) > MAX_DECISION_BYTES:
            raise InvalidRequest(f"The decisions about one reply may have {MAX_DECISION_BYTES} bytes in all.")
        if decision.outcome == "answered":
            _check(asked.request.schema, decision.answer, field="answer")
        elif decision.arguments is not None:
            _check(asked.request.schema, decision.arguments, field="arguments")
        return asked

    def _find(self, choice: Choice) -> Asked:
        found = self.state.asked.get(choice.call_id, [])
        found = [asked for asked in found if choice.cursor in (None, asked.request.cursor)]
        if not found:
            raise CallNotFound
        if choice.decision.outcome == "approved":
            found = [asked for asked in found if isinstance(asked.request, ApprovalRequest)]
            if not found:
                raise InvalidRequest("This call waits for an answer to its question, not for approval.")
        elif choice.decision.outcome == "answered":
            found = [asked for asked in found if isinstance(asked.request, InputRequest)]
            if not found:
                raise InvalidRequest("this call has asked no question: approve or deny it", field="answer")
        return found[-1]


def _effect(decision: Decision, request: UserRequest) -> str:
    """What a decision brings about, in a form that tells `1` from `true`. Two denials are the same."""
    arguments = decision.arguments
    if arguments is None and isinstance(request, ApprovalRequest):
        arguments = request.call.arguments
    return json.dumps([decision.outcome, arguments, decision.answer], sort_keys=True)


def _check(schema: JsonObject, value: JsonValue, *, field: str) -> None:
    from worker.protocol.argument_check import ArgumentCheck  # Most gateways never need its 3 MB.

    if problem := ArgumentCheck(schema).problem(cast(JsonObject, value)):
        raise InvalidRequest(problem.removeprefix("Invalid arguments: ")[:_MAX_PROBLEM_CHARS], field=field)
