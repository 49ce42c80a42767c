"""The plain path: one sequence at a time, through the calls that `generate` makes, with its cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worker.engine.architectures import has_length_dependent_rope
from worker.engine.batch import Batch
from worker.engine.devices import upload
from worker.engine.runners.base import ModelRunner
from worker.engine.sequence import RunnerLimits, Sequence


@dataclass
class _State:
    """The sequence that is running, as `generate` would hold it."""

    sequence: Sequence
    ids: Tensor
    arguments: dict[str, Any]
    """What `generate` carries between steps: the cache, the mask and an encoder's output."""


class PlainRunner(ModelRunner):
    """Runs any model that `generate` can run, for one sequence at a time, with the model's own cache."""

    def __init__(self, model: Any, *, context: int) -> None:
        self._model = model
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
            start = sequence.prompt_length if self._replays else end
            self._state = self._prepare(sequence, start)
            if "logits_to_keep" in self._state.arguments:
                self._state.arguments["logits_to_keep"] = chunk.outputs
            logits = self._advance(self._state, first=True)[-chunk.outputs :]
        for token in sequence.tokens[start:end]:
            self._state.ids = torch.cat([self._state.ids, upload([[token]], self._state.ids.device)], 1)
            logits = self._advance(self._state, first=False)[-1:]
        return logits

    def forget(self, sequence: Sequence) -> None:
        if self._state is not None and self._state.sequence is sequence:
            self._state = None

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

    def _advance(self, state: _State, *, first: bool) -> Tensor:
        model = self._model
        whole = first or not state.arguments.get("use_cache")
        inputs = model.prepare_inputs_for_generation(
            state.ids, next_sequence_length=None if whole else 1, is_first_iteration=first, **state.arguments
        )
        outputs = model(**inputs, return_dict=True)
        state.arguments = model._update_model_kwargs_for_generation(
            outputs, state.arguments, is_encoder_decoder=model.config.is_encoder_decoder
        )
        logits: Tensor = outputs.logits[0]
        return logits
