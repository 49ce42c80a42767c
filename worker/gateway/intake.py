"""Takes one request in, from its body's bytes to a submission that the service can queue."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic_core import to_json

from worker.errors import InvalidRequest, TooManyOpenReplies
from worker.gateway import history
from worker.gateway.auth import ApiKey, Caller
from worker.gateway.bodies import Json, Submission, parse_json
from worker.gateway.body_room import SMALL_REQUEST_BYTES, Reservation
from worker.gateway.budgets import metered
from worker.gateway.errors import BodyTooLarge, BodyTooSlow, GatewayBusy
from worker.gateway.shared import Gateway
from worker.protocol import MAX_INT32
from worker.protocol.attachments import attachments_in, with_parts

T = TypeVar("T")

MAX_LOOKUPS_AT_ONCE = 8
_MAX_TRACE_HEADER_CHARS = 512


class Intake:
    """Reads and admits one caller's request. Inside `with`, its bytes take up the gateway's room.

    With `may_repeat`, the request may ask for a reply that exists already, so the tenant's cap is no reason
    to refuse it unread.
    """

    def __init__(
        self, gateway: Gateway, request: web.Request, caller: Caller, *, may_repeat: bool = False
    ) -> None:
        self._gateway, self._request, self._caller = gateway, request, caller
        self._may_repeat = may_repeat
        self._reservation = Reservation(caller.tenant)
        self._size = self._body_size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    @property
    def is_small(self) -> bool:
        """Whether the request, with all that was fetched for it, takes none of the gateway's room."""
        return self._size <= SMALL_REQUEST_BYTES

    def release(self, *, keep: int = 0) -> None:
        """Say that nothing refers to the request's content any more, except to `keep` bytes of it."""
        self._gateway.body_room.release(self._reservation, keep=keep)

    async def read(self, parse: Callable[[Json], T]) -> T:
        """What `parse` makes of the body's JSON. For a large body it runs in a thread."""
        data = await self._bytes()
        self._size = self._body_size = len(data)
        if self._size <= SMALL_REQUEST_BYTES:
            return parse(parse_json(data))
        await self._reserve(self._size)
        async with self._gateway.parsing:
            return await asyncio.to_thread(lambda: parse(parse_json(data)))

    async def admit(self, submission: Submission) -> Submission:
        """The submission as the service takes it: within the caller's rights, and with all defaults."""
        caller, settings = self._caller, self._gateway.options
        model = await self._gateway.catalog.resolve(submission.model, caller)
        caller.check_rights(submission)
        self._check_text_size(submission)
        prompts, limit = len(submission.inputs), settings.max_text_bytes
        if prompts > 1 and prompts * len(to_json(submission.options)) > limit:
            problem = f"each prompt has its own copy of the options, and those may total {limit} bytes"
            raise BodyTooLarge(problem, field="input")
        if isinstance(caller, ApiKey):
            submission = metered(submission, caller, self._gateway, self._request)
        defaults = {
            "priority": min(0, caller.max_priority),
            "deadline": settings.default_deadline,
            "max_wait": settings.max_wait,
            "max_new_tokens": settings.default_max_tokens or MAX_INT32,
        }
        ours = {"tenant": caller.tenant, "max_open": caller.max_open, "trace": _trace(self._request.headers)}
        inputs = [
            it if isinstance(it, str) else await self._restored(await self._loaded(it))
            for it in submission.inputs
        ]
        return submission._replace(model=model, inputs=inputs, options=defaults | submission.options | ours)

    async def hold(self, size: int) -> None:
        """Count these bytes too, which the request takes from Redis or from a URL."""
        self._size += size
        await self._reserve(self._size)

    async def _bytes(self) -> bytearray:
        """Not `request.read()`, which keeps the bytes for as long as a stream is open."""
        request, options = self._request, self._gateway.options
        declared = request.content_length or 0
        # A compressed or chunked body can turn out to have any size.
        is_known = declared and "Content-Encoding" not in request.headers
        expected = declared if is_known else options.max_text_bytes
        await self._make_room(declared, expected)
        data = bytearray()
        try:
            async with asyncio.timeout(options.body_timeout):
                async for chunk in request.content.iter_any():
                    data += chunk
                    await self._make_room(len(data), expected)
        except TimeoutError:
            raise BodyTooSlow from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise InvalidRequest("The body does not match its Content-Encoding or its length.") from None
        return data

    async def _make_room(self, size: int, expected: int) -> None:
        """Once a body is known to be large, refuse it if it has no chance, or else wait for its room."""
        if size > self._gateway.options.max_body_bytes:
            raise BodyTooLarge(f"The body is larger than {self._gateway.options.max_body_bytes} bytes.")
        if size > SMALL_REQUEST_BYTES and not self._reservation.size:
            await self._refuse_at_cap()
            if await self._reserve(expected, is_arriving=True):
                await self._refuse_at_cap()
        if size > expected:
            await self._reserve(size, is_arriving=True)

    async def _reserve(self, size: int, *, is_arriving: bool = False) -> bool:
        """Returns whether it had to wait."""
        try:
            async with asyncio.timeout(self._gateway.options.room_timeout):
                return await self._gateway.body_room.reserve(self._reservation, size, is_arriving=is_arriving)
        except TimeoutError:
            raise GatewayBusy from None

    async def _refuse_at_cap(self) -> None:
        """Refuse a tenant that is at its cap for every model, since only the body says which it wants."""
        tenant, cap = self._caller.tenant, self._caller.max_open
        if cap is None or self._may_repeat or not (models := await self._gateway.catalog.names(self._caller)):
            return
        for model in models:
            if await self._gateway.service.open_replies(model, tenant) < cap:
                return
        raise TooManyOpenReplies(f"This tenant may have at most {cap} open replies.")

    def _check_text_size(self, submission: Submission) -> None:
        """Refuse a body that has used the room for images and files for anything else."""
        limit = self._gateway.options.max_text_bytes
        attached = [it for chat in submission.inputs if isinstance(chat, list) for it in attachments_in(chat)]
        # JSON may spell a slash or a line break in base64 with two characters, and a plus with six.
        if self._body_size - sum(len(it.source) * 9 // 8 for it in attached) > limit:
            raise BodyTooLarge(f"The body is larger than {limit} bytes, besides any images and files.")

    async def _loaded(self, chat: list[Json]) -> list[Json]:
        """The chat with its images and files fetched and checked."""
        if not (attachments := attachments_in(chat)):
            return chat
        return with_parts(chat, await self._gateway.media.load(attachments, self.hold))

    async def _restored(self, chat: list[Json]) -> list[Json]:
        """The chat with what its latest replies stored, up to the size of another body."""
        ids, finals, room = history.named_replies(chat), {}, self._gateway.options.max_text_bytes
        while ids and room > 0:
            batch, ids = ids[:MAX_LOOKUPS_AT_ONCE], ids[MAX_LOOKUPS_AT_ONCE:]
            lookups = [self._gateway.service.success(reply_id, self._caller.tenant) for reply_id in batch]
            for final in filter(None, await asyncio.gather(*lookups)):
                size = len(to_json(final.messages))
                room -= size
                if room >= 0:
                    finals[final.request_id] = final
                    self._size += size
            await self._reserve(self._size)
        return history.restored(chat, finals) if finals else chat


def _trace(headers: Mapping[str, str]) -> dict[str, str]:
    """The caller's W3C trace context, if it sent a usable one."""
    trace = {}
    for name in ("traceparent", "tracestate"):
        value = headers.get(name, "")
        if 0 < len(value) <= _MAX_TRACE_HEADER_CHARS and value.isascii():
            trace[name] = value
    return trace if "traceparent" in trace else {}
