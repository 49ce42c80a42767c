"""Turns a server's own account of a failure into one of our errors. No I/O."""

import re

from worker import errors
from worker.backends.remote.values import Json, count, section
from worker.net.endpoint import Endpoint

UNFINISHED = "The model server ended its stream before the reply was finished."
GIVEN_UP = "The model server gave up the reply, or ended it for an unknown reason."

_MAX_REPORT_CHARS = 2000
_ERROR_TYPE_STATUSES = {"validation": 400, "invalid_request_error": 400, "rate_limit_error": 429}

Wording = tuple[str, ...]
"""Patterns for what a server says only in English. The name of a group gives its meaning.

`refusal`: the request is at fault, whatever the status. `overload`: try again later. `overflow`: the input
is too long. `budget`: so may the budget be. `context`, `prompt`, `total` (prompt and budget) and `max_budget`
capture numbers of tokens. The dialects of OpenAI's API add more meanings.
"""

COMMON_WORDING: Wording = (
    r"(?P<overflow>context[ _](length|size|window)|maximum model length|prompt is too long)",
    r"(?P<overload>is overloaded)",
    r"(?P<budget>max_(completion_|new_|output_)?tokens|maxOutputTokens|requested \d+ output tokens)",
    r"context length is (?P<context>\d{1,9})",
    r"you requested (a total of |about )?(?P<total>\d{1,10}) tokens",
    r"your request has (?P<prompt>\d{1,9}) input tokens",
    r"supports at most (?P<max_budget>\d{1,9}) completion tokens",
)
"""The phrases that most servers have copied from OpenAI or from each other."""


def meanings(wording: Wording, message: str) -> dict[str, str]:
    """The named groups of every pattern that the message matches."""
    matches = [re.search(pattern, message[:_MAX_REPORT_CHARS], re.IGNORECASE) for pattern in wording]
    return {name: text for match in matches if match for name, text in match.groupdict().items()}


def reported_error(
    report: object, endpoint: Endpoint, wording: Wording, *, refused: bool = False
) -> errors.ChatWorkerError:
    """The error that a report stands for. With `refused`, the HTTP status has blamed the request."""
    said, fields = message_in(report) or "it gave no reason", fields_of(report)
    kind = str(fields.get("error_type") or fields.get("type"))
    status = count(fields.get("code")) or _ERROR_TYPE_STATUSES.get(kind)
    # The raw words are judged, since hiding a key such as "x" garbles the quoted ones.
    meant = meanings(wording, said) | meanings(wording, f"{kind} {fields.get('code')}")
    message = endpoint.quote(said)
    if status in (401, 403):
        return errors.BackendError("The model server refused this worker's credentials.")
    if status in (429, 503) or kind.startswith("overloaded") or "overload" in meant:
        return errors.BackendOverloaded(f"The model server is overloaded: {message}")
    if refused or status in (400, 413, 422) or "refusal" in meant:
        refusal = errors.ContextOverflow(message) if "overflow" in meant else errors.InvalidRequest(message)
        vars(refusal)["own_words"] = said[:_MAX_REPORT_CHARS]
        return refusal
    return errors.StreamBroken(f"The model server failed: {message}")


def own_words(refusal: errors.InvalidRequest) -> str:
    """A refusal as the server worded it. Never show this: unlike the message, it can hold a secret."""
    return str(vars(refusal).get("own_words", refusal))


def fields_of(report: object) -> Json:
    """An error's fields, which some servers nest under `error`, and some put in a list."""
    if isinstance(report, list) and report:
        report = report[0]
    return (section(report, "error") or report) if isinstance(report, dict) else {}


def message_in(report: object) -> str | None:
    fields = fields_of(report)
    # A server that validates with pydantic lists its complaints, each with the input, which is left out.
    complaints = fields.get("detail") or section(fields, "message").get("detail")
    if isinstance(complaints, list) and complaints and all(isinstance(it, dict) for it in complaints):
        return "; ".join(f"{it.get('loc')}: {it.get('msg')}" for it in complaints)
    candidates = (report, fields.get("error"), fields.get("message"), fields.get("detail"))
    return next((text for text in candidates if isinstance(text, str) and text), None)
