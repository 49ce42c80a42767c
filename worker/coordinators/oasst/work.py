"""Reads a `work` frame as a `WorkRequest`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from worker.errors import InvalidRequest
from worker.protocol import NEUTRAL_SAMPLING, PluginEntry, Text, WorkRequest

# These models ignore unknown fields. Ranges are left to `WorkRequest`, whose fields have the same paths.


class _Message(BaseModel):
    """One message of the thread."""

    role: Literal["prompter", "assistant"]
    content: Text | None = None


class _Thread(BaseModel):
    """The chat so far."""

    messages: list[_Message]


class _Sampling(BaseModel):
    """The sampling options that the protocol has."""

    max_new_tokens: int | None = 1024
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None


class _Plugin(PluginEntry, extra="ignore", frozen=True):
    """A plugin that the end user chose."""


class _Parameters(BaseModel):
    """How to answer."""

    sampling_parameters: _Sampling = _Sampling()
    do_sample: bool = True
    seed: int | None = None
    system_prompt: Text | None = None
    user_profile: Text | None = None
    user_response_instructions: Text | None = None
    plugins: list[_Plugin] = []
    plugin_max_depth: int = 4


class _Safety(BaseModel):
    """How strict the safety check is. Level 0 turns it off."""

    level: int = Field(0, ge=0, le=9)


class _Work(BaseModel):
    """A whole `work` frame."""

    id: str
    thread: _Thread
    parameters: _Parameters = _Parameters()
    safety_parameters: _Safety = _Safety()


def read_work(frame: dict[str, Any], *, max_total_length: int, stop: Sequence[str] = ()) -> WorkRequest:
    """The request in a frame. Raises `InvalidRequest`, naming the field at fault."""
    try:
        work = _Work.model_validate(frame)
        parameters = work.parameters.model_dump(
            exclude={"system_prompt", "user_profile", "user_response_instructions"}
        )
        # 0 asks for as many as fit. The reply pipeline lowers any limit to the room that the prompt leaves.
        wanted = work.parameters.sampling_parameters.max_new_tokens or max_total_length
        # In this protocol an option that is left out is off, whatever the model's own default is.
        sampling = NEUTRAL_SAMPLING | work.parameters.sampling_parameters.model_dump(exclude_none=True)
        parameters["sampling_parameters"] = sampling | {"max_new_tokens": min(wanted, max_total_length)}
        parameters |= {"stop": list(stop), "safety_level": work.safety_parameters.level, "on_overflow": "cut"}
        return WorkRequest.model_validate({"id": work.id, "input": _chat(work), "parameters": parameters})
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None


def _chat(work: _Work) -> list[dict[str, str]]:
    chat = [
        {"role": "user" if message.role == "prompter" else "assistant", "content": message.content}
        for message in work.thread.messages
        if message.content is not None  # A reply that never finished.
    ]
    if not chat:
        raise InvalidRequest("there is no message to answer", field="thread.messages")
    system = _system_text(work.parameters)
    return [{"role": "system", "content": system}, *chat] if system else chat


def _system_text(parameters: _Parameters) -> str:
    parts = []
    if parameters.system_prompt:
        parts.append(parameters.system_prompt)
    if parameters.user_profile:
        parts.append(f"About the user (draw on this only where it helps):\n{parameters.user_profile}")
    if parameters.user_response_instructions:
        parts.append(f"How the user wants to be answered:\n{parameters.user_response_instructions}")
    return "\n\n".join(parts)
