"""Chooses the runner for a model that transformers has built, and warms a runner up."""

from typing import Any

import torch
from loguru import logger

from worker.engine import architectures, cache, devices
from worker.engine.batch import Batch
from worker.engine.options import EngineOptions
from worker.engine.runners.base import ModelRunner
from worker.engine.sequence import Chunk, Sequence
from worker.errors import ChatWorkerError
from worker.interface import GenerateStreamParameters


def choose_runner(name: str, model: Any, budget: cache.Budget, settings: EngineOptions) -> ModelRunner:
    """The fastest runner that is known to be right for this model. The log says which, and why."""
    # Not at the top: these import transformers' modeling code, which the native path does without.
    from worker.engine.runners.paged import PagedRunner
    from worker.engine.runners.plain import PlainRunner

    places = dict.fromkeys(str(parameter.device) for parameter in model.parameters())
    placement = f"{str(model.dtype).removeprefix('torch.')} on {', '.join(places)}"
    if reason := architectures.why_not_batched(model):
        logger.warning("{} runs one request at a time ({}), because {}.", name, placement, reason)
        if budget.kv_memory is not None:
            logger.warning("--kv-memory has no effect on this model, which keeps its own cache.")
        return PlainRunner(model, context=budget.context, prefill_tokens=budget.prefill_tokens)
    if (runner := _gpu_runner(model, budget, settings.gpu_kernels)) is not None:
        placement += ", with the GPU kernels"
    else:
        runner = PagedRunner(model, budget=budget)
    announce_batched(name, placement, runner, budget)
    return runner


def _gpu_runner(model: Any, budget: cache.Budget, wanted: bool) -> ModelRunner | None:
    """The runner of the GPU path, or `None` and a log line if that cannot serve this model here."""
    places = {parameter.device for parameter in model.parameters()}
    if not wanted:
        if any(place.type == "cuda" for place in places):
            logger.info(
                "--backend-option gpu_kernels=on may be faster. `make gpu-check` tries it on this GPU."
            )
        return None
    if (reason := devices.why_no_kernels(places)) is None:
        try:
            from worker.engine.gpu.runner import GpuRunner

            return GpuRunner(model, budget=budget)
        except ChatWorkerError:
            raise
        except Exception as error:
            # Triton has many ways to fail: no C compiler, a GPU that it does not know, too large a head.
            devices.raise_if_broken(error, places)
            reason = f"they failed to start ({type(error).__name__}: {devices.first_line(error)})"
    logger.info("Not using the GPU kernels, because {}.", reason)
    return None


def announce_batched(name: str, placement: str, runner: ModelRunner, budget: cache.Budget) -> None:
    room = runner.limits.cache_tokens
    logger.info("{} runs batched ({}), with a cache of {:,} tokens.", name, placement, room)
    if room < budget.context:
        logger.warning("The cache limits the context to {:,} tokens, of {:,}.", room, budget.context)


@torch.inference_mode()
def warm_up(runner: ModelRunner) -> int:
    """Runs a prompt's step and a decoding step, and returns the width of the logits.

    A model that cannot run then fails at start, and the first request does not pay for lazy set-up.
    """
    parameters = GenerateStreamParameters(seed=0, top_p=0.5)
    sequence = Sequence(tokens=[1, 1], prompt_length=2, max_length=4, parameters=parameters, pages=[0])
    for start in (0, 2):
        logits = runner.forward(Batch([Chunk(sequence, start, len(sequence.tokens))]))
        runner.sample(logits, [sequence])
        sequence.tokens.append(1)
    runner.forget(sequence)
    return logits.shape[-1]
