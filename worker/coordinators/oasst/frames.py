"""The frames that a worker sends to the server.

The server answers a frame that it cannot parse or store by dropping the socket, which aborts every
reply on it. So every frame is built here, and all text is made fit to store.
"""

import json
import math
import re
from dataclasses import asdict
from typing import Any, ClassVar, assert_never

from pydantic import BaseModel, Field, ValidationError

from worker.coordinators.oasst.model_configs import ModelConfig
from worker.coordinators.oasst.plugin_report import MAX_REPORTED_CHARS, PluginReport
from worker.protocol import Event, JsonObject, events

# A character takes up to 12 bytes when escaped, and the server's limit is 16 MiB a frame.
MAX_TEXT_CHARS = 2**20
_MAX_NOTE_CHARS = 4096
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_FINISH_REASONS = {"length": "length", "stop_sequence": "stop_sequence", "cancelled": "stop_sequence"}

_encode = json.JSONEncoder(separators=(",", ":")).encode


class SafetyVerdict(BaseModel):
    """Why the safety hook rewrote a prompt: the `details` of its event, and what `safe_prompt` reports."""

    HOOK: ClassVar = "safety"
    level: int = Field(ge=0, le=9)
    prompt: str = ""
    label: str = ""
    rots: str = ""
    """The classifier's rules of thumb."""


def handshake(model_config: ModelConfig, concurrency: int, hardware: JsonObject) -> str:
    config = {"model_config": asdict(model_config), "max_parallel_requests": concurrency}
    return _encode({"config": config, "hardware_info": hardware})


def pong(ping_id: object, metrics: JsonObject) -> str:
    frame: JsonObject = {"response_type": "pong", "metrics": metrics}
    if isinstance(ping_id, str):
        frame["request_id"] = ping_id[:_MAX_NOTE_CHARS]
    return _encode(frame)


def from_event(
    event: Event, request_id: str, metrics: JsonObject, report: PluginReport | None = None
) -> str | None:
    """The frame for an event, or `None` if the protocol has none. `report` follows the job's tool calls."""
    frame: dict[str, Any] | None
    match event:
        case events.TokenResponse():
            frame = _token(event) if event.text else None
        case events.GeneratedTextResponse():
            reason = "length" if len(event.text) > MAX_TEXT_CHARS else event.finish_reason
            frame = {"response_type": "generated_text", "text": _storable(event.text), "metrics": metrics}
            frame["finish_reason"] = _FINISH_REASONS.get(reason, "eos_token")
            if report is not None and (used := report.used_plugin(event)):
                frame["used_plugin"] = _storable_throughout(used)
        case events.ErrorResponse():
            error = _storable(event.error, _MAX_NOTE_CHARS)
            frame = {"response_type": "error", "error": error, "metrics": metrics}
        case events.RewrittenPromptResponse():
            frame = _safe_prompt(event.details) if event.hook == SafetyVerdict.HOOK else None
        case events.AttemptStarted() | events.ToolCallResponse() | events.ToolResultResponse():
            frame = _storable_throughout(report.progress(event)) if report else None
        case events.PromptTokensResponse() | events.ReasoningResponse() | events.ResetResponse():
            frame = None
        case events.ProgressResponse() | events.DataResponse():
            frame = None
        case events.ApprovalRequest() | events.InputRequest():
            frame = None  # The protocol cannot ask, so its jobs never log these, nor the next two.
        case events.PausedResponse() | events.DecisionResponse():
            frame = None
        case _:
            assert_never(event)
    return None if frame is None else _encode(frame | {"request_id": request_id})


def _token(event: events.TokenResponse) -> dict[str, Any]:
    frame: JsonObject = {"response_type": "token", "text": _storable(event.text), "token_id": event.token_id}
    if event.log_prob is not None and math.isfinite(event.log_prob):
        frame["log_prob"] = event.log_prob
    return frame


def _safe_prompt(details: JsonObject) -> dict[str, Any] | None:
    try:
        verdict = SafetyVerdict.model_validate(details)
    except ValidationError:  # An operator's own hook has the same name.
        return None
    return {
        "response_type": "safe_prompt",
        "safe_prompt": _storable(verdict.prompt),
        "safety_parameters": {"level": verdict.level},
        "safety_label": _storable(verdict.label, _MAX_NOTE_CHARS),
        "safety_rots": _storable(verdict.rots, _MAX_NOTE_CHARS),
    }


def _storable_throughout(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _storable_throughout(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_storable_throughout(item) for item in value]
    return _storable(value, MAX_REPORTED_CHARS) if isinstance(value, str) else value


def _storable(text: str, most: int = MAX_TEXT_CHARS) -> str:
    return _UNSTORABLE.sub("\ufffd", text[:most])
