"""Stored responses: reading them, continuing them and removing them, on one caller's behalf.

A response is its reply, with the `Head` as the reply's attachment. Once it has ended, the first gateway to
see that stores its `Summary`. Its input is a turn of a thread, together with the output of the response
before it. So a follow-up needs only the latest response, and earlier ones may expire or be deleted.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from pydantic_core import from_json, to_json

from worker.errors import ReplyNotFound
from worker.gateway.apis.responses import ids
from worker.gateway.apis.responses.render import Head, ResponseRenderer, response_object
from worker.gateway.apis.responses.stream import ResponseStream
from worker.gateway.auth import ANYONE, Caller
from worker.gateway.bodies import Json
from worker.gateway.errors import BodyTooLarge, ItemNotFound
from worker.gateway.history import public_id
from worker.gateway.intake import Intake
from worker.gateway.shared import Gateway
from worker.protocol import GeneratedTextResponse
from worker.protocol.messages import CheckedImage, FilePart, TextPart
from worker.protocol.values import StoredModel
from worker.queue.kept import KeptReply
from worker.queue.layout import Queue

MAX_RESPONSES_PER_READ = 32
_CHECKED_PARTS: dict[str, type[StoredModel]] = {"text": TextPart, "image": CheckedImage, "file": FilePart}
_NOT_FOUND = "There is no such response: it was not stored, or it has expired or was deleted."


@dataclass(frozen=True)
class Summary:
    """All that is needed of a response that has ended, apart from replaying its events."""

    outcome: Json
    messages: list[Json]
    """What it adds to the chat, with the things that its items leave out."""
    open_calls: dict[str, str]
    """Our id for each call to the caller's functions, by the id that the caller got."""
    paused: Sequence[Json] = ()
    """The outcomes of its reply's earlier segments. All else is about the last."""

    @classmethod
    def of(cls, renderer: ResponseRenderer) -> "Summary":
        final = renderer.final
        if not isinstance(final, GeneratedTextResponse):
            final = renderer.state.success("cancelled")
        messages = [turn for turn in final.messages if turn["content"] or turn.keys() != {"role", "content"}]
        calls = {public_id(final, call): call.id for call in final.tool_calls}
        return cls(renderer.latest_outcome(), messages, calls, renderer.paused)


@dataclass(frozen=True)
class StoredResponse:
    """A response as it stands."""

    reply_id: str
    head: Head
    outcome: Json
    summary: Summary | None = None
    """`None` while it is open, and for one that ended in a pause."""
    ended_at: float | None = None
    segments: Sequence[Json] = ()
    """The outcomes of all of its reply's responses that are over."""

    def json(self) -> Json:
        return response_object(self.head, self.reply_id, self.outcome, self.ended_at)


class StoredResponses:
    """The responses of one caller's tenant. Any other tenant's do not exist."""

    def __init__(self, gateway: Gateway, caller: Caller) -> None:
        self._service, self._max_bytes = gateway.service, gateway.options.max_text_bytes
        self._keep_for = gateway.options.response_retention
        self._tenant = None if caller is ANYONE else caller.tenant

    async def head(self, response_id: str) -> tuple[str, Head]:
        """The id of a response's reply, and its head. Raises `ReplyNotFound`."""
        reply_id, kept = await self._find(response_id)
        return reply_id, _head(reply_id, kept, ids.segment_of_response(response_id))

    async def get(self, response_id: str) -> StoredResponse:
        """Raises `ReplyNotFound`."""
        return await self._load(*await self._find(response_id), ids.segment_of_response(response_id))

    async def input_of(self, head: Head, intake: Intake) -> list[Json]:
        """The chat that a response answers, without its instructions. Raises `ReplyNotFound`."""
        if (turn := head.turn) is None:
            raise ReplyNotFound(_NOT_FOUND)
        await intake.hold(head.thread_bytes)
        turns = await self._service.on_kept(turn, lambda store: store.read_turns(turn))
        if not turns:
            raise ReplyNotFound(_NOT_FOUND)
        return [_with_checked_parts(message) for content in turns for message in from_json(content)]

    async def items(self, references: dict[int, str], intake: Intake) -> dict[int, Json]:
        """The output items with these ids, by their places in `input`. Their responses are kept longer."""
        places: dict[str, list[int]] = {}
        for place, item_id in references.items():
            places.setdefault(ids.reply_of_item(item_id) or "", []).append(place)
        found, room = {}, self._max_bytes
        for batch in _batches(filter(None, places)):
            room_before = room
            for reply_id, kept in (await self._read(batch, renew=True)).items():
                response = await self._load(reply_id, kept)
                outcomes = [response.outcome, *response.segments] if response.head.turn else []
                output = {item["id"]: item for outcome in outcomes for item in outcome["output"]}
                for place in places[reply_id]:
                    if references[place] in output:
                        found[place] = output[references[place]]
                        room -= len(to_json(found[place]))
                    if room < 0:
                        raise BodyTooLarge(f"its references exceed {self._max_bytes} bytes", field="input")
            await intake.hold(room_before - room)
        if missing := references.keys() - found.keys():
            raise ItemNotFound(references[min(missing)], field=f"input.{min(missing)}.id")
        return found

    async def summarize(self, renderer: ResponseRenderer) -> tuple[Summary, float | None]:
        """Store the summary of a response that has ended. Returns it, and the time at which it ended."""
        assert renderer.final is not None
        summary, reply_id, cursor = Summary.of(renderer), renderer.reply_id, str(renderer.final.cursor)
        data = to_json(summary)
        ended_at = await self._service.on_kept(
            reply_id, lambda store: store.summarize(reply_id, cursor, data)
        )
        return summary, ended_at

    async def delete(self, response_id: str) -> None:
        """Stop a response and remove it. Its input stays only while later responses go on from it."""
        reply_id, head = await self.head(response_id)
        await self.release(head)
        await self._service.delete(reply_id)

    async def release(self, head: Head) -> None:
        if (turn := head.turn) is not None:
            await self._service.on_kept(turn, lambda store: store.release_turn(turn))

    async def keep_input(self, head: Head, seconds: float) -> None:
        """Keep a response's input for so much longer, as its reply has paused."""
        if (turn := head.turn) is not None:
            await self._service.on_kept(turn, lambda store: store.keep_turn(turn, self._keep_for, seconds))

    async def _find(self, response_id: str) -> tuple[str, KeptReply]:
        reply_id = ids.reply_of_response(response_id)
        if reply_id is None or not (found := await self._read([reply_id])):
            raise ReplyNotFound(_NOT_FOUND)
        return reply_id, found[reply_id]

    async def _read(self, reply_ids: Sequence[str], *, renew: bool = False) -> dict[str, KeptReply]:
        return await self._service.on_kept(
            reply_ids[0], lambda store: store.read_kept(reply_ids, self._tenant, renew=renew)
        )

    async def _load(self, reply_id: str, kept: KeptReply, segment: int = 0) -> StoredResponse:
        head = _head(reply_id, kept, segment)
        if kept.summary is not None:
            return _ended(reply_id, head, Summary(**from_json(kept.summary)), kept.ended_at)
        stream = ResponseStream(head, reply_id, after=sys.maxsize)
        await self._service.replay(reply_id, stream.frames, has_ended=kept.ended_at is not None)
        renderer = stream.renderer
        if renderer.final is not None:
            return _ended(reply_id, head, *await self.summarize(renderer))
        if segment > len(renderer.paused):
            raise ReplyNotFound(_NOT_FOUND)
        if renderer.is_over:
            await self.keep_input(head, renderer.timeout)
        if not renderer.has_begun and (await self._service.info(reply_id)).state in ("waiting", "paused"):
            return StoredResponse(reply_id, head, {"status": "queued", "output": []})
        return StoredResponse(reply_id, head, renderer.outcome(), segments=renderer.paused)


def _head(reply_id: str, kept: KeptReply, segment: int) -> Head:
    return Head(**from_json(kept.attachment)).of_segment(reply_id, segment)


def _ended(reply_id: str, head: Head, summary: Summary, ended_at: float | None) -> StoredResponse:
    """One of the responses of a reply that has ended. Raises `ReplyNotFound` past the last."""
    segments = [*summary.paused, summary.outcome]
    if head.segment >= len(segments):
        raise ReplyNotFound(_NOT_FOUND)
    if head.segment < len(summary.paused):
        return StoredResponse(reply_id, head, segments[head.segment], segments=segments)
    return StoredResponse(reply_id, head, summary.outcome, summary, ended_at, segments)


def _with_checked_parts(message: Json) -> Json:
    """A stored message, marked so that the images and files which it came with are not decoded again."""
    if "parts" not in message:
        return message
    return message | {"parts": [_CHECKED_PARTS[it["type"]].model_construct(**it) for it in message["parts"]]}


def _batches(reply_ids: Iterable[str]) -> Iterable[list[str]]:
    """The ids in lists that one call can read, since each is within one queue."""
    for _, group in groupby(sorted(reply_ids), key=Queue.of_reply):
        same_queue = list(group)
        for start in range(0, len(same_queue), MAX_RESPONSES_PER_READ):
            yield same_queue[start : start + MAX_RESPONSES_PER_READ]
