"""The plain path: one sequence at a time, through the calls that `generate` makes, with its cache."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from worker.engine.architectures import has_length_dependent_rope, is_causal
from worker.engine.batch import Batch
from worker.engine.devices import upload
from worker.engine.runners.base import ModelRunner
from worker.engine.sequence import RunnerLimits, Sequence

# Attention that is not fused holds a score for every head, token of the part, and token before it.
_PREFILL_TOKENS = 512


@dataclass
class _State:
    """The sequence that is running, as `generate` would hold it."""

    sequence: Sequence
    ids: Tensor
    arguments: dict[str, Any]
    """What `generate` carries between steps: the cache, the mask and an encoder's output."""
    outputs: Any = None
    """What the latest forward pass returned."""


class PlainRunner(ModelRunner):
    """Runs any model that `generate` can run, for one sequence at a time, with the model's own cache."""

    def __init__(self, model: Any, *, context: int, prefill_tokens: int | None = None) -> None:
        self._model = model
        self._prefill_tokens = prefill_tokens or _PREFILL_TOKENS
        self._state: _State | None = None
        self._replays = has_length_dependent_rope(model.config)
        self.devices = frozenset(parameter.device for parameter in model.parameters())
        # The model owns the cache, so one nominal page stands for it, with room for an encoder's EOS.
        self.limits = RunnerLimits(sequences=1, pages=1, page_size=context + 1, prefill_tokens=None)

    def forward(self, batch: Batch) -> Tensor:
        (chunk,) = batch.chunks
        sequence, start, end = chunk
        if start == 0 or self._state is None:
            # Where a key depends on the length at which it was made, retrace the original steps.
            start = sequence.prompt_length if self._replays else _prefill_end(sequence, end)
            self._state, logits = self._prefill(sequence, start, chunk.outputs)
        for token in sequence.tokens[start:end]:
            logits = self._extend(self._state, [token], outputs=1)
        return logits

    def forget(self, sequence: Sequence) -> None:
        if self._state is not None and self._state.sequence is sequence:
            self._state = None

    def _prefill(self, sequence: Sequence, length: int, outputs: int) -> tuple[_State, Tensor]:
        """Computes the first `length` tokens, in parts if it can, with the logits of the last `outputs`."""
        size = self._prefill_tokens
        state = self._prepare(sequence, length)
        if length <= size or sequence.images or not self._takes_parts(state):
            return state, self._advance(state, None, outputs)

        def outputs_before(end: int) -> int:
            return max(0, end - (length - outputs))

        state = self._prepare(sequence, size)
        parts = [self._advance(state, None, outputs_before(size))]
        for start in range(size, length, size):
            end = min(start + size, length)
            wanted = outputs_before(end) - outputs_before(start)
            parts.append(self._extend(state, sequence.tokens[start:end], outputs=wanted))
        return state, torch.cat(parts)

    def _takes_parts(self, state: _State) -> bool:
        """Whether a prompt in parts is known to give what it gives whole.

        That holds for attention over cached keys, under transformers' own causal mask. A model that makes
        its own mask, or has a recurrent layer, may take several tokens for the start of a new text.
        """
        cache = state.arguments.get("cache")
        return (
            type(self._model).__module__.startswith("transformers.models.")
            and hasattr(inspect.getmodule(self._model.get_decoder()), "create_causal_mask")
            and is_causal(self._model.config)
            and not self._replays
            and type(cache) is DynamicCache
            and {type(layer) for layer in cache.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}
        )

    def _prepare(self, sequence: Sequence, length: int) -> _State:
        """Let `generate` set everything up for this architecture, and take over at its loop."""

        def take_over(
            model: Any,
            input_ids: Tensor,
            logits_processor: object,
            stopping_criteria: object,
            generation_config: object,
            **model_kwargs: Any,
        ) -> _State:
            return _State(sequence, input_ids, model_kwargs)

        device, tokens = self._model.device, sequence.tokens[:length]
        extra: dict[str, Any] = {}
        if "static" in (self._model.generation_config.cache_implementation or ""):
            extra["cache_implementation"] = "dynamic"  # A static cache would reserve the whole budget.
        if self._model.config.is_encoder_decoder:
            tokens, reply = tokens[: sequence.prompt_length], tokens[sequence.prompt_length :]
            defaults = self._model.generation_config
            first = defaults.decoder_start_token_id
            first = defaults.bos_token_id if first is None else first
            extra["decoder_input_ids"] = upload([[first, *reply]], device)
        if spans := sequence.images:
            extra |= spans[0].inputs(tuple(span.image for span in spans), tokens, self._model)
        ids = upload([tokens], device)
        state: _State = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=sequence.max_length - length,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            custom_generate=take_over,
            **extra,
        )
        return state

    def _extend(self, state: _State, tokens: list[int], *, outputs: int) -> Tensor:
        """Adds tokens to the text, and returns the logits of the last `outputs` of them."""
        state.ids = torch.cat([state.ids, upload([tokens], state.ids.device)], 1)
        state.arguments = self._model._update_model_kwargs_for_generation(
            state.outputs,
            state.arguments,
            is_encoder_decoder=self._model.config.is_encoder_decoder,
            num_new_tokens=len(tokens),
        )
        return self._advance(state, len(tokens), outputs)

    def _advance(self, state: _State, new_tokens: int | None, outputs: int) -> Tensor:
        """One forward pass, over the last `new_tokens` tokens. The first pass, over all, has `None`."""
        if "logits_to_keep" in state.arguments:
            state.arguments["logits_to_keep"] = max(1, outputs)  # Zero would keep them all.
        inputs = self._model.prepare_inputs_for_generation(
            state.ids,
            next_sequence_length=new_tokens if state.arguments.get("use_cache") else None,
            is_first_iteration=new_tokens is None,
            **state.arguments,
        )
        state.outputs = self._model(**inputs, return_dict=True)
        logits: Tensor = state.outputs.logits[0]
        # A view would keep the unwanted rows in memory.
        return logits[len(logits) - outputs :].clone()


def _prefill_end(sequence: Sequence, end: int) -> int:
    """How far the first pass may go. There, an image token that the model wrote would pass for an image's."""
    if sequence.images and (image_token := sequence.tokens[sequence.images[0].start]) in sequence.reply:
        return sequence.tokens.index(image_token, sequence.prompt_length)
    return end
