"""The frames that we send.

The server answers a frame that it cannot parse or store by dropping the socket, which aborts every
reply on it. So every frame is built here, and all text is made fit to store.
"""

import json
import math
import re
from dataclasses import asdict
from typing import Any

from worker.coordinators.oasst.model_configs import ModelConfig
from worker.coordinators.oasst.plugin_report import MAX_REPORTED_CHARS, PluginReport
from worker.protocol import (
    ErrorResponse,
    Event,
    GeneratedTextResponse,
    JsonObject,
    RewrittenPromptResponse,
    TokenResponse,
)

# A character takes up to 12 bytes when escaped, and the server's limit is 16 MiB a frame.
MAX_TEXT_CHARS = 2**20
_MAX_NOTE_CHARS = 4096
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_FINISH_REASONS = {"length": "length", "stop_sequence": "stop_sequence", "cancelled": "stop_sequence"}

_encode = json.JSONEncoder(separators=(",", ":")).encode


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
    """`None` for an event that the protocol has no frame for."""
    frame: dict[str, Any]
    match event:
        case TokenResponse() if event.text:
            frame = {"response_type": "token", "text": _storable(event.text), "token_id": event.token_id}
            if event.log_prob is not None and math.isfinite(event.log_prob):
                frame["log_prob"] = event.log_prob
        case GeneratedTextResponse():
            reason = "length" if len(event.text) > MAX_TEXT_CHARS else event.finish_reason
            frame = {
                "response_type": "generated_text",
                "text": _storable(event.text),
                "finish_reason": _FINISH_REASONS.get(reason, "eos_token"),
                "metrics": metrics,
            }
            if report is not None and (used := report.used_plugin(event)):
                frame["used_plugin"] = _storable_throughout(used)
        case ErrorResponse():
            frame = {
                "response_type": "error",
                "error": _storable(event.error, _MAX_NOTE_CHARS),
                "metrics": metrics,
            }
        case RewrittenPromptResponse(hook="safety", details={"level": int(level), **details}) if (
            0 <= level <= 9
        ):
            frame = {
                "response_type": "safe_prompt",
                "safe_prompt": _storable(str(details.get("prompt", ""))),
                "safety_parameters": {"level": level},
                "safety_label": _storable(str(details.get("label", "")), _MAX_NOTE_CHARS),
                "safety_rots": _storable(str(details.get("rots", "")), _MAX_NOTE_CHARS),
            }
        case _ if report is not None and (progress := report.progress(event)):
            frame = {"response_type": "plugin_intermediate", **_storable_throughout(progress)}
        case _:
            return None
    frame["request_id"] = request_id
    return _encode(frame)


def _storable_throughout(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _storable_throughout(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_storable_throughout(item) for item in value]
    return _storable(value, MAX_REPORTED_CHARS) if isinstance(value, str) else value


def _storable(text: str, most: int = MAX_TEXT_CHARS) -> str:
    return _UNSTORABLE.sub("\ufffd", text[:most])
