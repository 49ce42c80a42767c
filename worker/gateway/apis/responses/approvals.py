"""The decisions in a request's `input`, and the response in which a reply acts on them. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from worker.errors import CallNotFound, InvalidRequest
from worker.gateway.apis.responses import ids
from worker.gateway.apis.responses.items import ApprovalRequestItem, ApprovalResponseItem, InputItem
from worker.protocol.decisions import Choice, Decision
from worker.protocol.state import ReplyState

_ALONE = "the paused response goes on from here, so send anything else once it has answered"


class Approvals(NamedTuple):
    """The decisions with which a request resumes a paused reply."""

    reply_id: str
    choices: list[Choice]
    labels: dict[str, str]
    """The plugin of each tool, as far as the input says."""

    def segment(self, state: ReplyState) -> int:
        """The number of the reply's segment that acts on the last of them. A repeat finds the same one."""
        approvals = [state.asked[choice.call_id][0] for choice in self.choices]
        return max(asked.decided_after if asked.decision else state.pauses for asked in approvals)


def approvals_in(items: Sequence[InputItem], previous_id: str | None) -> Approvals | None:
    """The input's new decisions, or `None` if it has none. Raises `InvalidRequest` or `CallNotFound`.

    A client that sends the whole chat sends earlier decisions too. Those have the model's output after them.
    """
    start = max((index + 1 for index, item in enumerate(items) if item.is_from_model), default=0)
    latest = dict(enumerate(items[start:], start))
    decided = {index: item for index, item in latest.items() if isinstance(item, ApprovalResponseItem)}
    if not decided:
        return None
    asked = {item.approval_request_id for item in decided.values()}
    # What comes before the requests is the chat that the paused reply has already.
    first = min(index for index, item in latest.items() if index in decided or item.id in asked)
    for index, item in latest.items():
        is_new = previous_id is not None or index > first
        if is_new and not isinstance(item, ApprovalRequestItem | ApprovalResponseItem):
            raise InvalidRequest(_ALONE, field=f"input.{index}")

    reply_id = ids.reply_of_response(previous_id) if previous_id else None
    choices = []
    for index, item in decided.items():
        field = f"input.{index}.approval_request_id"
        if (named := ids.reply_of_item(item.approval_request_id)) is None:
            raise CallNotFound("that is not the id of an mcp_approval_request", field=field)
        if named != (reply_id := reply_id or named):
            raise InvalidRequest("that request belongs to another response", field=field)
        decision = Decision.read("approved") if item.approve else Decision.read("denied", reason=item.reason)
        choices.append(Choice(ids.name_of_item(item.approval_request_id), decision))
    assert reply_id is not None
    labels = {it.name: it.server_label for it in latest.values() if isinstance(it, ApprovalRequestItem)}
    return Approvals(reply_id, choices, labels)
