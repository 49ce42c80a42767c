"""A backend that says the last message back, a word at a time."""

import re

from worker.backends.base import Backend, BackendOptions
from worker.errors import ConfigError
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token


class ParrotBackend(Backend):
    def __init__(self, options: BackendOptions):
        if options.settings:
            raise ConfigError("The parrot backend takes no --backend-option.")

    async def ready(self) -> Capabilities:
        # With `continues_from`, a worker that takes a reply over passes in what was said already.
        return Capabilities(input="messages", continues_from="text", model_id="parrot")

    async def stream(self, request: GenerateStreamRequest):
        heard = request.inputs if isinstance(request.inputs, str) else request.inputs[-1].content
        words = re.findall(r"\s*\S+", heard.removeprefix(request.generated_text))
        said = words[: request.remaining_tokens]
        for word in said:
            yield GenerateStreamResponse(token=Token(text=word))
        reason = "length" if len(said) < len(words) else "eos_token"
        yield GenerateStreamResponse(details=StreamDetails(generated_tokens=len(said), finish_reason=reason))
