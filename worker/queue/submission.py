"""A submit's arguments, checked and in the form in which they are stored. No I/O."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from worker import errors
from worker.errors import InvalidRequest
from worker.protocol import OPTION_NAMES, Name, SamplingParameters, WorkRequest, media_of, requirements
from worker.protocol.attachments import check_totals
from worker.protocol.chats import may_have_media, read_chat
from worker.protocol.decisions import REQUEST_TYPES, RequestType
from worker.protocol.schema_size import check_schemas
from worker.queue import routing
from worker.queue.conversation import ConversationName, conversation_of
from worker.queue.layout import Queue, digest

MAX_PRIORITY = 100
MAX_COPIES = 128
MAX_MESSAGES = 2**15
MAX_REPEATED_OWNER_BYTES = 256 * 1024
"""Up to this much in all, each copy has its own metadata, which is where the first release looks for it."""
_OWNER_FIELDS = {"tenant", "user", "metadata"}
_REQUEST = TypeAdapter(WorkRequest)


class Placement(BaseModel):
    """The arguments of a submit that say where its jobs go, and that their workers never see."""

    model: Name
    copies: int = Field(1, ge=1, le=MAX_COPIES)
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    deadline: Annotated[float, Field(gt=0, le=365 * 86400)] | None = None
    max_wait: Annotated[float, Field(gt=0, le=365 * 86400)] | None = None
    fail_fast: bool = False
    """For the gateway: refuse the job if the model has workers, and the backends of all of them are down."""
    idempotency_key: Name | None = None
    max_open: Annotated[int, Field(ge=0)] | None = None
    bound: bool = False
    pause_for: Sequence[RequestType] = REQUEST_TYPES
    conversation: ConversationName | None = None
    attachment: str = ""
    """For the gateway: text that stays with the reply. See `worker.queue.kept`."""
    keep_for: Annotated[float, Field(gt=0)] | None = None
    """Seconds for which such a reply is kept, if that is longer than the queue's retention."""
    before_queueing: Callable[..., Awaitable[str]] | None = None
    """For the gateway: takes the `Submission`, and returns its payer. See `worker.queue.ledger`."""


_ARGUMENTS = {*Placement.model_fields, *_OWNER_FIELDS, "trace", "secrets", *OPTION_NAMES}


class Submission:
    """One call of `submit`. Raises `InvalidRequest`, naming the field."""

    def __init__(self, input: object, arguments: Mapping[str, Any]) -> None:
        self.place, self.request = _validate(input, arguments)
        check_schemas(self.request.parameters)
        check_totals(media_of(self.request.input), field="input")
        self.queue = Queue.of_model(self.place.model)
        self.ids = self.queue.copy_ids(self.request.id, self.place.copies)
        self.conversation = conversation_of(self.request, self.place.conversation)
        self.required = requirements.of_request(self.request)
        if self.place.copies > 1:
            self.required.add(routing.COPIES)
        if self.place.max_wait is not None:
            self.required.add(routing.MAX_WAIT)
        self.payload = _REQUEST.dump_json(self.request, exclude_defaults=True)
        """Bytes, since a string with a single emoji takes four of them for each character of base64."""
        self.secrets = json.dumps(self.request.secrets) if self.request.secrets else None
        """They are in neither the payload nor the digests, which outlast the reply."""
        self.owner = self.request.model_dump_json(include=_OWNER_FIELDS, exclude_defaults=True)
        self.shared_owner = ""
        """The owner with its metadata, if that is too large to repeat. `owner` then lacks the metadata."""
        if self.place.copies > 1 and self.place.copies * len(self.owner.encode()) > MAX_REPEATED_OWNER_BYTES:
            self.shared_owner = self.owner
            self.owner = self.request.model_dump_json(include={"tenant", "user"}, exclude_defaults=True)
        self.nonce = secrets.token_hex(8)
        """Tells this call from another with the same idempotency key."""
        self.digest, self.identity = self._digests()
        self.payer: str | None = None
        self.not_after: int | None = None
        """Once it has been sent: when Redis stops accepting it, in milliseconds by Redis's clock."""
        self.max_open = self.place.max_open
        """The cap that its queue is to apply."""
        self.is_routed = False
        """Whether its client has allowed for the model's partitions."""

    @classmethod
    async def prepare(cls, input: object, arguments: Mapping[str, Any]) -> Self:
        """A submission that was made in a thread if it has images, since checking those takes a while."""
        return (
            await asyncio.to_thread(cls, input, arguments) if may_have_media(input) else cls(input, arguments)
        )

    def move_to(self, queue: Queue) -> None:
        """Give it ids in another of its model's partitions. It must not have been queued."""
        old_id = self.request.id
        new_id = queue.tag + old_id.removeprefix(self.queue.tag)
        self.queue, self.ids = queue, queue.copy_ids(new_id, self.place.copies)
        self.request = self.request.model_copy(update={"id": new_id})
        self.payload = self.payload.replace(old_id.encode(), new_id.encode(), 1)

    def refusal(self, outcome: list[Any], max_waiting: int) -> errors.ChatWorkerError | None:
        """The error for what submit.lua answered, or `None` if the jobs are queued."""
        model = self.place.model
        match outcome:
            case ["queued"]:
                return None
            case ["full"]:
                return errors.QueueFull(f"The queue for {model} is full: {max_waiting} jobs may wait.")
            case ["tenant full"]:
                message = f"This tenant may have at most {self.place.max_open} open replies."
                return errors.TooManyOpenReplies(message)
            case ["memory", limit]:
                return share_exceeded(limit, model)
            case ["unmet", *offers]:
                return routing.refusal(self.required, offers)
            case ["down"]:
                return errors.BackendUnavailable(f"Every server of {model} is down.")
            case ["conflict"]:
                return errors.IdempotencyConflict(
                    "it was used for a different request", field="idempotency_key"
                )
        return errors.QueueUnavailable("Redis did not answer in time.")

    def _digests(self) -> tuple[str, str | None]:
        """The digest that every release compares, and one that ignores the order of JSON keys."""
        if self.place.idempotency_key is None:
            return self.nonce, None  # Only this call can send its ids again.
        # A repeat has a trace of its own, and is still the same request.
        left_out: dict[str, Any] = {"trace": True}
        more = [str(self.place.copies)] if self.place.copies > 1 else []
        if media := media_of(self.request.input):  # Their digests stand in, which spares copies of them.
            left_out["input"] = {"__all__": {"parts": {"__all__": {"data"}}}}
            more += [part.digest for part in media]
        content = self.request.model_dump_json(exclude_defaults=True, exclude=left_out)
        return digest(content, *more), digest(json.dumps(json.loads(content), sort_keys=True), *more)


def share_exceeded(limit: int, model: str) -> errors.QueueFull:
    return errors.QueueFull(
        f"This request would take its tenant past its share of Redis's memory, which is "
        f"{limit:,} bytes for {model} now. Delete some replies, or wait until they expire."
    )


def copy_of(request: WorkRequest, reply_id: str, index: int) -> WorkRequest:
    """The request of one copy. Each has a seed of its own, or all would write the same."""
    parameters = request.parameters
    if parameters.seed not in (None, -1):
        parameters = parameters.model_copy(update={"seed": ((parameters.seed or 0) + index) % 2**64})
    return request.model_copy(update={"id": reply_id, "parameters": parameters})


def with_secrets(request: WorkRequest, stored: bytes | None) -> WorkRequest:
    """The request, with the secrets that were stored beside it."""
    return request.model_copy(update={"secrets": json.loads(stored)}) if stored else request


def _validate(input: object, arguments: Mapping[str, Any]) -> tuple[Placement, WorkRequest]:
    if unknown := arguments.keys() - _ARGUMENTS:
        name = min(unknown)[:64]
        raise InvalidRequest(f"there is no such option{errors.did_you_mean(name, _ARGUMENTS)}", field=name)
    if isinstance(input, list | tuple) and len(input) > MAX_MESSAGES:
        raise InvalidRequest(f"a chat may have at most {MAX_MESSAGES:,} messages", field="input")
    options = {name: value for name, value in arguments.items() if name in OPTION_NAMES}
    sampling = {name: options.pop(name) for name in SamplingParameters.model_fields if name in options}
    if sampling and "sampling_parameters" in options:
        raise InvalidRequest("give it inside sampling_parameters, or omit those", field=next(iter(sampling)))
    try:
        place = Placement.model_validate(arguments)
        tenant = arguments.get("tenant", "default")
        fields = {
            "id": Queue.of_model(place.model).new_reply_id(str(tenant), place.idempotency_key),
            "input": read_chat(input),
            "parameters": {"sampling_parameters": sampling, **options},
            "tenant": tenant,
            "user": arguments.get("user"),
            "metadata": arguments.get("metadata") or {},
            "trace": arguments["trace"],
            "secrets": {} if arguments.get("secrets") is None else arguments["secrets"],
        }
        return place, WorkRequest.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None
