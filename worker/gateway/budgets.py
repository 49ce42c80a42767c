"""Applies a key's limits to a request, as it is admitted."""

from contextlib import suppress

from aiohttp import web
from pydantic import TypeAdapter, ValidationError

from worker.gateway.auth import ApiKey
from worker.gateway.bodies import Submission
from worker.gateway.limits import default_reply_tokens, limits_in
from worker.gateway.meter import Meter
from worker.gateway.shared import Gateway

HEADERS = web.RequestKey("rate_limit_headers", dict[str, str])
"""What the response to a request is to say about its limits."""

_INTEGER = TypeAdapter(int)


def metered(submission: Submission, key: ApiKey, gateway: Gateway, request: web.Request) -> Submission:
    """The submission with a `meter`, and with replies no longer than the key allows."""
    options = dict(submission.options)
    user = options.get("user") if key.per_user is not None else None
    limits = [*limits_in(key, of_user=False), *limits_in(key.per_user if user else None, of_user=True)]
    replies = len(submission.inputs) * submission.copies
    if "max_new_tokens" not in options:
        configured = min(filter(None, [gateway.options.default_max_tokens, key.max_tokens]), default=None)
        if tokens := default_reply_tokens(limits, configured, replies):
            options["max_new_tokens"] = tokens
    elif key.max_tokens is not None:
        with suppress(ValidationError):  # The submit refuses it, and says why.
            options["max_new_tokens"] = min(
                _INTEGER.validate_python(options["max_new_tokens"]), key.max_tokens
            )
    meter = Meter(gateway.accounts, key.key_id, user, limits, replies)
    request[HEADERS] = meter.headers
    return submission._replace(options=options, meter=meter)
