"""Filler words, for trying a fleet without a model."""

import asyncio
import random
from collections.abc import AsyncGenerator

from pydantic import Field

from worker.backends.base import Backend, BackendOptions, BackendSettings
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token

_WORDS = (
    "lorem ipsum dolor sit amet consectetur adipiscing elit sed do eiusmod tempor incididunt ut labore et "
    "dolore magna aliqua enim ad minim veniam quis nostrud exercitation ullamco laboris nisi aliquip ex ea"
)
_VOCABULARY = _WORDS.split()
_SENTENCE = 8


class LoremSettings(BackendSettings, frozen=True):
    """The `--backend-option`s of the `lorem` backend."""

    delay: float = Field(0.2, ge=0, allow_inf_nan=False)
    """Seconds between words."""
    words: int = Field(40, ge=1)


class LoremBackend(Backend):
    """A backend with no model. Its reply depends on the input and the seed alone."""

    def __init__(self, options: BackendOptions) -> None:
        self._settings = LoremSettings.parse(options.settings)

    async def ready(self) -> Capabilities:
        return Capabilities(
            input="messages",
            options=frozenset({"seed", "ignore_eos"}),
            continues_from="ids",
            fingerprint="lorem",
            model_id="lorem",
        )

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        parameters, start = request.parameters, len(request.generated)
        length = parameters.max_new_tokens if parameters.ignore_eos else self._settings.words
        end = min(length, parameters.max_new_tokens)
        dice = random.Random(f"{parameters.seed} {request.inputs}")
        for position in range(end):
            word_id = dice.randrange(len(_VOCABULARY))
            if position >= start:
                await asyncio.sleep(self._settings.delay)
                yield GenerateStreamResponse(token=Token(text=_spell(word_id, position, length), id=word_id))
        details = StreamDetails(
            generated_tokens=max(end - start, 0),
            seed=parameters.seed,
            finish_reason="length" if end == parameters.max_new_tokens else "eos_token",
        )
        yield GenerateStreamResponse(details=details)


def _spell(word_id: int, position: int, length: int) -> str:
    word = _VOCABULARY[word_id] if position % _SENTENCE else _VOCABULARY[word_id].capitalize()
    ends_sentence = (position + 1) % _SENTENCE == 0 or position + 1 == length
    return f"{' ' if position else ''}{word}{'.' if ends_sentence else ''}"
