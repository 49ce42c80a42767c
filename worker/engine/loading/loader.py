"""From the operator's options to an engine that is ready to step."""

import json
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from worker._util import host
from worker.engine import cache, devices
from worker.engine.detokenizer import Vocabulary
from worker.engine.engine import Engine, ModelRunner
from worker.engine.loading import architectures
from worker.engine.options import EngineOptions
from worker.engine.runners.native.library import Kernel, Unavailable
from worker.engine.runners.native.runner import NativeRunner, choose_kernel
from worker.engine.runners.paged import PagedRunner
from worker.engine.runners.plain import PlainRunner
from worker.engine.sampling.grammar import GrammarCompiler
from worker.engine.sampling.sampler import sample
from worker.engine.sequence import Chunk, Sequence
from worker.errors import ChatWorkerError, ConfigError, FatalError
from worker.interface import BackendOptions, GenerateStreamParameters
from worker.prompting.hub import explain_loading
from worker.prompting.tokenizer import load_tokenizer

_UNSTATED_CONTEXT = 4096
_TOO_LARGE = "it does not fit in memory. Try --quantize, more GPUs, or a lower --kv-memory."


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What it takes to check a request and to read its tokens."""

    vocabulary: Vocabulary
    grammars: GrammarCompiler | None
    embedded_ids: int
    predicted_ids: int
    max_total_tokens: int
    is_encoder_decoder: bool


def load(options: BackendOptions) -> tuple[Engine, ModelInfo]:
    """Blocks. Call it on the thread that will step the engine. Raises `ConfigError` or `FatalError`."""
    name = _check(options)
    engine_options = EngineOptions.parse(options.settings)
    targets = devices.choose_devices(options.device)
    torch.set_num_threads(options.threads or host.usable_cores())
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        with explain_loading(name):
            return _load(name, options, engine_options, targets)
    except ChatWorkerError:
        raise
    except Exception as error:
        if devices.is_broken(error, targets):
            raise FatalError(f"The device failed: {devices.first_line(error)}") from error
        reason = _TOO_LARGE if devices.is_out_of_memory(error) else devices.first_line(error)
        raise ConfigError(f"Cannot load {name!r}: {reason}") from error


def _check(options: BackendOptions) -> str:
    """Refuse what is plainly wrong before a long download. Returns the model's name."""
    if not options.model:
        raise ConfigError("The local backend needs --model.")
    if options.dtype != "auto" and options.dtype not in devices.DTYPES:
        raise ConfigError(f"--dtype {options.dtype!r} is not one of auto, {', '.join(devices.DTYPES)}.")
    if options.quantize not in (None, "int8", "nf4"):
        raise ConfigError(f"--quantize {options.quantize!r} is not one of int8, nf4.")
    for setting, least in {"kv_memory": 1, "threads": 1, "concurrency": 1, "max_context": 2}.items():
        if (value := getattr(options, setting)) is not None and value < least:
            raise ConfigError(f"--{setting.replace('_', '-')} must be at least {least}.")
    return options.model


def _load(
    name: str, options: BackendOptions, engine_options: EngineOptions, targets: list[torch.device]
) -> tuple[Engine, ModelInfo]:
    tokenizer = load_tokenizer(
        options.tokenizer or name,
        # A revision belongs to the model's repository.
        revision=options.revision if options.tokenizer in (None, name) else None,
        trust_remote_code=options.trust_remote_code,
    )
    config = transformers.AutoConfig.from_pretrained(
        name, revision=options.revision, trust_remote_code=options.trust_remote_code
    )
    kernel = _native_kernel(config, options, engine_options) if targets[0].type == "cpu" else None
    # The kernel quantizes for itself.
    as_loaded = replace(options, dtype="bfloat16", quantize=None) if kernel else options
    model = _load_model(name, config, as_loaded, targets)
    stated = [length for length in (architectures.context_length(config), options.max_context) if length]
    context = min(stated, default=_UNSTATED_CONTEXT)
    runner = _make_runner(model, kernel, context, options, engine_options)
    predicted_ids = _warm_up(runner)

    end_ids = model.generation_config.eos_token_id
    vocabulary = Vocabulary(tokenizer, [end_ids] if isinstance(end_ids, int) else end_ids or ())
    try:
        grammars = GrammarCompiler(tokenizer, predicted_ids, vocabulary.end_ids)
    except ValueError as error:
        logger.warning("Grammars do not work with this tokenizer: {}", devices.first_line(error))
        grammars = None
    return Engine(runner, share_prefixes=engine_options.prefix_cache), ModelInfo(
        vocabulary=vocabulary,
        grammars=grammars,
        predicted_ids=predicted_ids,
        embedded_ids=model.get_input_embeddings().weight.shape[0],
        max_total_tokens=min(context, runner.limits.cache_tokens),
        is_encoder_decoder=bool(model.config.is_encoder_decoder),
    )


def _native_kernel(config: Any, options: BackendOptions, engine_options: EngineOptions) -> Kernel | None:
    try:
        return choose_kernel(config, options, engine_options)
    except Unavailable as reason:
        logger.info("Not using the native CPU kernel, because {}.", reason)
        return None


def _make_runner(
    model: Any, kernel: Kernel | None, context: int, options: BackendOptions, engine_options: EngineOptions
) -> ModelRunner:
    name, dtype = options.model, str(model.dtype).removeprefix("torch.")
    places = dict.fromkeys(str(parameter.device) for parameter in model.parameters())
    placement = f"{dtype} on {', '.join(places)}"
    if reason := architectures.why_not_batched(model):
        logger.warning("{} runs one request at a time ({}), because {}.", name, placement, reason)
        if options.kv_memory is not None:
            logger.warning("--kv-memory has no effect on this model, which keeps its own cache.")
        return PlainRunner(model, context=context)

    runner: ModelRunner
    budget = cache.Budget(context, options.concurrency, options.kv_memory)
    if kernel is None:
        runner = PagedRunner(model, budget=budget, prefill_tokens=engine_options.prefill_tokens)
    else:
        int8 = options.quantize == "int8"
        runner = NativeRunner(
            model, kernel, int8=int8, budget=budget, prefill_tokens=engine_options.prefill_tokens
        )
        placement = f"{options.quantize or dtype} on the native {kernel.name} kernel"
    room = runner.limits.cache_tokens
    logger.info("{} runs batched ({}), with a cache of {:,} tokens.", name, placement, room)
    if room < context:
        logger.warning("The cache limits the context to {:,} tokens, of {:,}.", room, context)
    return runner


def _load_model(name: str, config: Any, options: BackendOptions, targets: list[torch.device]) -> Any:
    source: dict[str, Any] = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    dtype = devices.DTYPES.get(options.dtype) or devices.best_dtype(targets, config.dtype)
    arguments = source | _placement(targets) | _quantization(options.quantize, config, dtype)
    _download_shards(name, options.revision)

    seq2seq = config.is_encoder_decoder
    loader: Any = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(name, dtype=dtype, output_loading_info=True, **arguments)
    if missing := report["missing_keys"]:
        # transformers would go on with random values in their place.
        raise ConfigError(f"Cannot load {name!r}: its checkpoint lacks weights, such as {min(missing)}.")
    if len(targets) > 1 and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise ConfigError(f"Cannot load {name!r}: {_TOO_LARGE}")
    return model.eval().requires_grad_(False)


def _placement(targets: list[torch.device]) -> dict[str, Any]:
    if len(targets) == 1:
        return {"device_map": {"": targets[0]}}
    # An even split leaves each GPU room for the cache of its own layers.
    room = {device.index: devices.free_memory(device) * 9 // 10 for device in targets}
    return {"device_map": "balanced", "max_memory": room}


def _quantization(method: str | None, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    if method is None:
        return {}
    if getattr(config, "quantization_config", None):
        logger.warning("--quantize has no effect: this checkpoint is quantized already.")
        return {}
    if find_spec("bitsandbytes") is None:
        raise ConfigError.missing_extra("--quantize", "quantize")
    settings: dict[str, Any] = (
        {"load_in_8bit": True}
        if method == "int8"
        else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    )
    return {"quantization_config": transformers.BitsAndBytesConfig(**settings)}


def _download_shards(name: str, revision: str | None) -> None:
    """Fetch a split checkpoint on this thread. transformers would use a thread pool, and Python
    cannot exit until such a pool has finished, however long after Ctrl-C that is."""

    def fetch(filename: str) -> str | None:
        return transformers.utils.hub.cached_file(
            name, filename, revision=revision, _raise_exceptions_for_missing_entries=False
        )

    for weights in ("model.safetensors", "pytorch_model.bin"):
        if fetch(weights):
            return
        if index := fetch(f"{weights}.index.json"):
            for shard in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())):
                fetch(shard)
            return


@torch.inference_mode()
def _warm_up(runner: ModelRunner) -> int:
    """A model that cannot run fails now, and the first request does not pay for lazy set-up.

    Returns the width of the logits.
    """
    parameters = GenerateStreamParameters(seed=0, top_p=0.5)
    sequence = Sequence(tokens=[1, 1], prompt_length=2, max_length=4, parameters=parameters, pages=[0])
    logits = runner.forward([Chunk(sequence, 0, 2)])
    sample(logits, [sequence])
    runner.forget(sequence)
    return logits.shape[-1]
