"""Decides which of a job's options its backend gets. No I/O."""

import hashlib
from collections.abc import Collection

from worker.errors import UnsupportedOption
from worker.interface import GenerateStreamParameters
from worker.protocol import STRICT_OPTIONS, WorkRequest

_DEFAULTS = GenerateStreamParameters()
_ALWAYS_HONOURED = {"max_new_tokens", "do_sample", "stop", "details", "plugins"}


def negotiate(request: WorkRequest, supported: Collection[str]) -> tuple[GenerateStreamParameters, list[str]]:
    """The parameters to send, and the names of the hints that were dropped. Raises `UnsupportedOption`."""
    parameters = GenerateStreamParameters.from_work_parameters(request.parameters).normalized()
    lacking = [
        name
        for name, value in parameters
        if name not in supported and name not in _ALWAYS_HONOURED and value != getattr(_DEFAULTS, name)
    ]
    if refused := [name for name in lacking if name in STRICT_OPTIONS]:
        raise UnsupportedOption(f"{', '.join(refused)}: this model's backend cannot honour that.")
    changes = {name: getattr(_DEFAULTS, name) for name in lacking}
    if parameters.do_sample and parameters.seed is None and "seed" in supported:
        changes["seed"] = _seed_of(request.id)
    return parameters.model_copy(update=changes), lacking


def _seed_of(request_id: str) -> int:
    """The same on every worker, and within the 31 bits that every server and JSON parser keeps."""
    return int.from_bytes(hashlib.sha256(request_id.encode()).digest()[:4]) >> 1
