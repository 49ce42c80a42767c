"""Decides which of a job's options its backend gets. No I/O."""

import hashlib
from collections.abc import Collection

from worker.errors import UnsupportedOption
from worker.interface import GenerateStreamParameters
from worker.protocol import STRICT_OPTIONS, Trait, WorkRequest, fields_with

_DEFAULTS = GenerateStreamParameters()
TEMPLATE_OPTIONS = fields_with(Trait.TEMPLATE, GenerateStreamParameters)
_UNIVERSAL = fields_with(Trait.UNIVERSAL, GenerateStreamParameters)


def negotiate(request: WorkRequest, supported: Collection[str]) -> tuple[GenerateStreamParameters, list[str]]:
    """The parameters to send, and the names of the hints that were dropped. Raises `UnsupportedOption`."""
    parameters = GenerateStreamParameters.from_work_parameters(request.parameters).normalized()
    lacking = [
        name
        for name, value in parameters
        if name not in supported and name not in _UNIVERSAL and value != getattr(_DEFAULTS, name)
    ]
    if refused := [name for name in lacking if name in STRICT_OPTIONS]:
        reason = "this model's backend cannot honour that"
        raise UnsupportedOption.from_problems([(name, reason) for name in refused])
    if parameters.do_sample and parameters.seed is None and "seed" in supported:
        parameters = parameters.model_copy(update={"seed": _seed_of(request.id)})
    return without(parameters, lacking), lacking


def unset_options(request: WorkRequest) -> frozenset[str]:
    """The sampling options that the request leaves to the model."""
    return frozenset(name for name, value in request.parameters.sampling_parameters if value is None)


def without(parameters: GenerateStreamParameters, names: Collection[str]) -> GenerateStreamParameters:
    return parameters.model_copy(update={name: getattr(_DEFAULTS, name) for name in names})


def _seed_of(request_id: str) -> int:
    """A seed that every worker arrives at, within the 31 bits that every server and JSON parser keeps."""
    return int.from_bytes(hashlib.sha256(request_id.encode()).digest()[:4]) >> 1
