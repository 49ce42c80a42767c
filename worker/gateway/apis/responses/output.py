"""The items of a response's `output`, each with the events that announce and complete it. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from worker.gateway.bodies import Json
from worker.gateway.sse import to_json
from worker.protocol import ToolCall
from worker.protocol.items import ResultItem


@dataclass(kw_only=True, slots=True)
class OutputItem(ABC):
    """An item as the client has it. Its events have no sequence numbers yet."""

    id: str
    index: int
    """Its `output_index`. That of a withdrawn item is not used again."""
    status: str = "in_progress"

    @property
    def is_open(self) -> bool:
        return self.status == "in_progress"

    @abstractmethod
    def json(self) -> Json:
        """The item as it stands."""

    def open(self) -> Iterator[Json]:
        added = self.json() | self._empty()
        yield {"type": "response.output_item.added", "output_index": self.index, "item": added}
        yield from self._opening()

    def close(self, status: str) -> Iterator[Json]:
        """The events that end the item. A second call gives none."""
        if self.is_open:
            self.status = status
            yield from self._closing()
            yield {"type": "response.output_item.done", "output_index": self.index, "item": self.json()}

    @abstractmethod
    def _empty(self) -> Json:
        """The fields that inner events fill, as they are before those events."""

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self) -> Iterator[Json]: ...

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, "output_index": self.index, **fields}


@dataclass(kw_only=True, slots=True)
class MessageOutput(OutputItem):
    """A run of the answer."""

    utf8: bytearray = field(default_factory=bytearray)
    logprobs: list[Json] = field(default_factory=list)

    def json(self) -> Json:
        about = {"id": self.id, "type": "message", "role": "assistant", "status": self.status}
        return about | {"content": [self._part()]}

    def grow(self, text: str, logprobs: list[Json]) -> Json:
        self.utf8 += text.encode()
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _empty(self) -> Json:
        return {"content": []}

    def _opening(self) -> Iterator[Json]:
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _closing(self) -> Iterator[Json]:
        part = self._part()
        yield self._event("output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"])
        yield self._event("content_part.done", content_index=0, part=part)

    def _part(self) -> Json:
        text = self.utf8.decode()
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self.logprobs)}


@dataclass(kw_only=True, slots=True)
class ReasoningOutput(OutputItem):
    """A run of reasoning. It is shown as a summary, since only those events are known to all clients."""

    utf8: bytearray = field(default_factory=bytearray)

    def json(self) -> Json:
        return {"id": self.id, "type": "reasoning", "summary": [self._part()]}

    def grow(self, text: str) -> Json:
        self.utf8 += text.encode()
        return self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _empty(self) -> Json:
        return {"summary": []}

    def _opening(self) -> Iterator[Json]:
        yield self._event("reasoning_summary_part.added", summary_index=0, part=self._part())

    def _closing(self) -> Iterator[Json]:
        part = self._part()
        yield self._event("reasoning_summary_text.done", summary_index=0, text=part["text"])
        yield self._event("reasoning_summary_part.done", summary_index=0, part=part)

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self.utf8.decode()}


@dataclass(kw_only=True, slots=True)
class _CallOutput(OutputItem):
    """A call. Workers check one before anyone sees it, so its arguments come in one piece."""

    call: ToolCall

    @property
    def arguments(self) -> str:
        return to_json(self.call.arguments)

    def _empty(self) -> Json:
        return {"arguments": ""}


@dataclass(kw_only=True, slots=True)
class FunctionCallOutput(_CallOutput):
    """A call to one of the caller's functions."""

    call_id: str

    def json(self) -> Json:
        about = {"id": self.id, "type": "function_call", "status": self.status, "call_id": self.call_id}
        return about | {"name": self.call.name, "arguments": self.arguments}

    def _opening(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=self.arguments)

    def _closing(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", name=self.call.name, arguments=self.arguments)


@dataclass(kw_only=True, slots=True)
class ApprovalRequestOutput(_CallOutput):
    """A call to one of the workers' tools that waits for approval. It comes whole, with no inner events."""

    label: str

    def json(self) -> Json:
        about = {"id": self.id, "type": "mcp_approval_request", "server_label": self.label}
        return about | {"name": self.call.name, "arguments": self.arguments}

    def _empty(self) -> Json:
        return {}

    def _opening(self) -> Iterator[Json]:
        yield from ()

    _closing = _opening


@dataclass(kw_only=True, slots=True)
class McpCallOutput(_CallOutput):
    """A call to one of the workers' tools. It stays open until its result comes."""

    label: str
    approval_request_id: str | None = None
    result: ResultItem | None = None

    def json(self) -> Json:
        about = {"id": self.id, "type": "mcp_call", "status": self.status, "server_label": self.label}
        outcome: Json = {"output": None, "error": None, "approval_request_id": self.approval_request_id}
        if self.result and self.result.failed:
            outcome["error"] = {"type": "mcp_tool_execution_error", "content": self.result.content}
        elif self.result:
            outcome["output"] = self.result.content
        return about | {"name": self.call.name, "arguments": self.arguments} | outcome

    def _opening(self) -> Iterator[Json]:
        yield self._event("mcp_call.in_progress")
        yield self._event("mcp_call_arguments.delta", delta=self.arguments)
        yield self._event("mcp_call_arguments.done", arguments=self.arguments)

    def _closing(self) -> Iterator[Json]:
        yield self._event("mcp_call.completed" if self.status == "completed" else "mcp_call.failed")
