"""Builds an engine from the operator's options: loads the model, and chooses the runner for it."""

import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers
from loguru import logger
from transformers.utils.hub import resolve_revision

from worker._util import host
from worker.engine import architectures, cache, devices
from worker.engine.detokenizer import Vocabulary
from worker.engine.engine import Engine
from worker.engine.images import ImageReader
from worker.engine.loading import generation_config, runners
from worker.engine.options import EngineOptions
from worker.engine.runners.base import ModelRunner
from worker.engine.runners.native.checkpoint import find_checkpoint
from worker.engine.runners.native.library import Unavailable
from worker.engine.runners.native.runner import NativeRunner, choose_kernel
from worker.engine.sampling.grammar import GrammarCompiler
from worker.errors import ChatWorkerError, ConfigError
from worker.interface import BackendOptions
from worker.prompting.hub import explain_loading
from worker.prompting.tokenizer import load_tokenizer

_UNSTATED_CONTEXT = 4096
_TOO_LARGE = "it does not fit in memory. Try --quantize, more GPUs, or a lower --kv-memory."


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What the backend needs to know of a model, to check a request and to read its tokens."""

    vocabulary: Vocabulary
    grammars: GrammarCompiler | None
    images: ImageReader | None
    embedded_ids: int
    predicted_ids: int
    max_total_tokens: int
    max_concurrency: int
    is_encoder_decoder: bool
    sampling_defaults: dict[str, Any]


class _LoadedModel(NamedTuple):
    """A model in its runner, and what its files say about it, whichever path loaded it."""

    runner: ModelRunner
    config: Any
    generation_config: Any
    context: int
    embedded_ids: int
    predicted_ids: int
    images: ImageReader | None = None


def load(options: BackendOptions) -> tuple[Engine, ModelInfo]:
    """Loads the model, which blocks. Call it on the thread that will step the engine.

    Raises `ConfigError` or `FatalError`.
    """
    if not options.model:
        raise ConfigError("The local backend needs --model.")
    targets = devices.choose_devices(options.device)
    torch.set_num_threads(options.threads or host.usable_cores())
    # cuDNN's attention stalls every chat to plan for each new shape, and our shapes keep changing.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        with explain_loading(options.model):
            return _load(options.model, options, targets)
    except ChatWorkerError:
        raise
    except Exception as error:
        devices.raise_if_broken(error, targets)
        reason = _TOO_LARGE if devices.is_out_of_memory(error) else devices.first_line(error)
        raise ConfigError(f"Cannot load {options.model!r}: {reason}") from error


def _load(name: str, options: BackendOptions, targets: list[torch.device]) -> tuple[Engine, ModelInfo]:
    settings = EngineOptions.parse(options.settings)
    # Every file then comes from one commit, and those in the cache are found without asking the hub again.
    options = replace(options, revision=resolve_revision(name, options.revision))
    tokenizer_name = options.tokenizer or name
    # A revision belongs to the model's repository.
    revision = options.revision if tokenizer_name == name else None
    tokenizer = load_tokenizer(tokenizer_name, revision=revision, trust_remote_code=options.trust_remote_code)
    model = _load_native(name, options, settings) if targets[0].type == "cpu" else None
    model = model or _load_with_transformers(name, options, settings, targets)
    runner, predicted_ids = model.runner, model.predicted_ids

    end_ids = generation_config.end_ids(model.generation_config, model.config, predicted_ids)
    vocabulary = Vocabulary(tokenizer, end_ids)
    try:
        grammars = GrammarCompiler(
            tokenizer, predicted_ids, vocabulary.end_ids, max_seconds=settings.grammar_seconds
        )
    except ValueError as error:
        logger.warning("Grammars do not work with this tokenizer: {}", devices.first_line(error))
        grammars = None
    engine = Engine(runner, share_prefixes=settings.prefix_cache, speculate=settings.speculation)
    return engine, ModelInfo(
        vocabulary=vocabulary,
        grammars=grammars,
        images=model.images,
        predicted_ids=predicted_ids,
        embedded_ids=model.embedded_ids,
        max_total_tokens=min(model.context, runner.limits.cache_tokens),
        max_concurrency=runner.limits.sequences,
        is_encoder_decoder=bool(model.config.is_encoder_decoder),
        sampling_defaults=generation_config.sampling_defaults(model.generation_config),
    )


def _load_native(name: str, options: BackendOptions, settings: EngineOptions) -> _LoadedModel | None:
    """The model on the native path, straight from its files, or `None` after a log line that says why not."""
    try:
        stated, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=options.revision)
        config, kernel = choose_kernel(stated, options, settings.native)
        checkpoint = find_checkpoint(name, options.revision, config)
        budget = _budget(config, options, settings)
        runner = NativeRunner(config, checkpoint, kernel, int8=options.quantize == "int8", budget=budget)
    except Unavailable as reason:
        logger.info("Not using the native CPU kernel, because {}.", reason)
        return None
    placement = f"{options.quantize or 'bfloat16'} on the native {kernel.name} kernel"
    runners.announce_batched(name, placement, runner, budget)
    generation = generation_config.load(name, options.revision)
    return _LoadedModel(
        runner, config, generation, budget.context, config.vocab_size, runners.warm_up(runner)
    )


def _load_with_transformers(
    name: str, options: BackendOptions, settings: EngineOptions, targets: list[torch.device]
) -> _LoadedModel:
    # Not at the top, as the native path starts seconds sooner without transformers' modeling code.
    from worker.engine.loading import checkpoint, processor

    source: dict[str, Any] = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(name, **source)
    budget = _budget(config, options, settings)
    with checkpoint.explain_experts(name, config):
        model = checkpoint.load_model(config, options, targets)
        runner = runners.choose_runner(name, model, budget, settings)
        predicted_ids = runners.warm_up(runner)
    embedded_ids = model.get_input_embeddings().weight.shape[0]
    images = processor.load_image_reader(model, options, settings)
    return _LoadedModel(
        runner, model.config, model.generation_config, budget.context, embedded_ids, predicted_ids, images
    )


def _budget(config: Any, options: BackendOptions, settings: EngineOptions) -> cache.Budget:
    stated = [length for length in (architectures.context_length(config), options.max_context) if length]
    context = min(stated, default=_UNSTATED_CONTEXT)
    return cache.Budget(context, options.concurrency, options.kv_memory, settings.prefill_tokens)
