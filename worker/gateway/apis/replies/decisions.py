"""The body of `POST /v1/replies/{id}/calls/{call_id}`. No I/O."""

from typing import Any

from pydantic import StrictBool

from worker.errors import InvalidRequest
from worker.gateway.bodies import Json, RequestModel
from worker.protocol.decisions import Choice, Decision


class DecisionBody(RequestModel):
    """An approval, with or without other `arguments`; a denial, with or without a `reason`; or an answer."""

    approve: StrictBool | None = None
    arguments: Json | None = None
    reason: str | None = None
    answer: Any = None
    event_id: str | None = None
    """That of the request's event. With it, the decision can apply to that request only."""

    @classmethod
    def choice(cls, call_id: str, given: Json) -> Choice:
        """Raises `InvalidRequest`, also for an unknown field: a misspelt `arguments` must not approve."""
        body = cls.read(given)
        body.refuse_unknown()
        if body.arguments is not None and body.approve is not True:
            raise InvalidRequest("it goes only with approve: true", field="arguments")
        if body.reason and body.approve is not False:
            raise InvalidRequest("it goes only with approve: false", field="reason")
        if body.approve is None and "answer" in given:  # A null is an answer too, if the schema allows it.
            decision = Decision.read("answered", answer=body.answer)
        elif body.approve is None or body.answer is not None:
            raise InvalidRequest("give either approve, as true or false, or answer", field="approve")
        elif body.approve:
            decision = Decision.read("approved", arguments=body.arguments)
        else:
            decision = Decision.read("denied", reason=body.reason)
        return Choice(call_id, decision, body.event_id)
