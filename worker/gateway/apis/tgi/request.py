"""TGI's request body, as a submission. No I/O."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import ConfigDict

from worker.errors import InvalidRequest
from worker.gateway.bodies import Copies, GrammarFormat, Options, RequestModel, Submission
from worker.protocol import NEUTRAL_SAMPLING, OPTIONS, Name, SamplingParameters, Trait, fields_with

_WARPERS = fields_with(Trait.SAMPLING, SamplingParameters)
"""The options that only matter to sampling. In TGI, any but a neutral value turns sampling on."""


class _Parameters(Options):
    """The `parameters` of a body."""

    unsupported: ClassVar[Mapping[str, str]] = {"adapter_id": "adapters are not supported"}

    max_new_tokens: int = 100
    do_sample: bool = False
    best_of: Copies = 1
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    grammar: GrammarFormat = GrammarFormat(type="text")


class GenerateBody(RequestModel):
    """The body of all of TGI's routes that generate."""

    model_config = ConfigDict(extra="forbid")

    inputs: str
    parameters: _Parameters = _Parameters()
    stream: bool = False
    model: Name | None = None

    @property
    def wants_details(self) -> bool:
        return self.parameters.details or self.parameters.decoder_input_details

    def submission(self, *, stream: bool) -> Submission:
        given, copies = self.parameters, self.parameters.best_of
        given.refuse_unknown()
        warpers = {name: value for name, value in (given.model_extra or {}).items() if name in _WARPERS}
        if stream and copies > 1:
            raise InvalidRequest("the best cannot be known while streaming", field="best_of")
        if stream and given.decoder_input_details:
            raise InvalidRequest("a stream has no place for them", field="decoder_input_details")
        if copies > 1 and not (given.do_sample or warpers):
            raise InvalidRequest("it needs sampling, so set do_sample", field="best_of")
        is_warped = any(value not in OPTIONS[name].neutral for name, value in warpers.items())
        options, spellings = given.options(
            "inputs",
            max_new_tokens=("max_new_tokens", given.max_new_tokens),
            do_sample=("do_sample", given.do_sample or is_warped or copies > 1),
            logprobs=("best_of", True if copies > 1 else None),
            top_n_tokens=("top_n_tokens", given.top_n_tokens),
            prompt_logprobs=("decoder_input_details", given.decoder_input_details),
            grammar=("grammar", given.grammar.grammar("grammar")),
        )
        # In TGI an option that is left out is off, whatever the model's own default.
        submission = Submission(
            self.model, [self.inputs], NEUTRAL_SAMPLING | options, spellings, copies, stream
        )
        return submission._replace(
            with_tokens=self.wants_details or copies > 1, echoes=given.return_full_text
        )
