"""Open-Assistant's safety server, as a prompt hook."""

import asyncio
from typing import Self

from worker.coordinators.oasst.frames import SafetyVerdict
from worker.errors import BackendError, HookFailed
from worker.net.endpoint import Endpoint
from worker.net.http import HttpClient, read_json
from worker.plugins.base import PromptContext, Rewrite
from worker.protocol import Message

# The lowest safety level at which a label that contains the word takes effect.
_TRIGGERS = {"intervention": 1, "caution": 2}


class SafetyHook:
    """A prompt hook that asks a safety classifier about each chat.

    A flagged chat is still answered, with advice put before its last user message. Jobs at safety level 0 are
    left alone.
    """

    name = SafetyVerdict.HOOK

    def __init__(self, url: str, *, timeout: float = 30) -> None:
        self._http = HttpClient(Endpoint(url, name="safety server"))
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.close()

    async def check(self) -> None:
        """Tries the server on a greeting, and raises `HookFailed` unless it is classified."""
        _read_verdict(await self._classify("Hi", 1))

    async def before_prompt(self, context: PromptContext) -> Rewrite | None:
        level = context.request.parameters.safety_level
        if level == 0:
            return None
        label, rules = _read_verdict(await self._classify(await context.render(context.input), level))
        if not any(word in label and level >= lowest for word, lowest in _TRIGGERS.items()):
            return None
        rots = " and ".join(rules)
        advice = f"A safety check labelled this message {label}. Answer it responsibly"
        advice += f", bearing in mind: {rots}.\n\n" if rots else ".\n\n"
        rewritten = _advise(context.input, advice)
        verdict = SafetyVerdict(prompt=await context.render(rewritten), label=label, rots=rots, level=level)
        return Rewrite(rewritten, verdict.model_dump())

    async def _classify(self, prompt: str, level: int) -> str:
        body = {"inputs": prompt, "parameters": {"level": level}}
        try:
            async with asyncio.timeout(self._timeout), self._http.request("POST", "/safety", body) as answer:
                if answer.status != 200:
                    raise self._http.status_error(answer)
                result = await read_json(answer)
        except TimeoutError:
            raise HookFailed(f"The safety server did not answer within {self._timeout:g} s.") from None
        except BackendError as error:
            raise HookFailed(str(error)) from None
        match result:
            case {"outputs": str(outputs)}:
                return outputs
        raise HookFailed("The safety server's answer has no `outputs` text.")


def _read_verdict(outputs: str) -> tuple[str, list[str]]:
    """The label and rules of thumb in `<pad> LABEL<sep> rule<sep> rule</s>`."""
    text = outputs.encode(errors="replace").decode()
    label, *rules = text.replace("<pad>", "").replace("</s>", "").split("<sep>")
    if not label.strip():
        raise HookFailed("The safety server's answer has no label.")
    stripped = [rule.strip(". \n") for rule in rules]
    return label.strip(), [rule for rule in stripped if rule]


def _advise(original: str | list[Message], advice: str) -> str | list[Message]:
    if isinstance(original, str):
        return advice + original
    chat = list(original)
    for index in reversed(range(len(chat))):
        if chat[index].role == "user":
            chat[index] = chat[index].model_copy(update={"content": advice + chat[index].content})
            return chat
    return [*chat, Message(role="user", content=advice.rstrip())]
