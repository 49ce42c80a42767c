"""The two ends of the reply pipeline, in memory. Events go through the stored format, as in Redis."""

import asyncio
from dataclasses import dataclass, field

from harness.waiting import SECOND, soon
from worker.backends.base import Backend
from worker.coordinators.base import Interruption
from worker.errors import JobLost, UnknownTool
from worker.interface import Capabilities, GenerateStreamResponse, StreamDetails, Token
from worker.plugins.base import SelectedTools, ToolSpec
from worker.prompting.prompter import Prompter
from worker.prompting.template import ChatTemplate
from worker.protocol import (
    Final,
    ResetResponse,
    SamplingParameters,
    TokenResponse,
    WorkRequest,
    decode_event,
    encode_event,
)
from worker.reply.monitor import BackendMonitor
from worker.reply.run import ReplyRun, ReplyServices
from worker.reply.watchdog import Timeouts

EOS = Token(text="</s>", special=True)
QUICK = Timeouts(retry=0.3 * SECOND, first_retry=0.001)
HANG = object()
CHATML = ChatTemplate(None, "chatml")


def request(input="Hi", *, raw=False, tenant="default", **options):
    if isinstance(input, str) and not raw:
        input = [{"role": "user", "content": input}]
    sampling = {name: options.pop(name) for name in SamplingParameters.model_fields if name in options}
    parameters = {"sampling_parameters": sampling, **options}
    return WorkRequest.model_validate(
        {"id": "r1", "input": input, "parameters": parameters, "tenant": tenant}
    )


class MemoryJob:
    """With `dies_after`, its worker is gone once that many events are stored."""

    waited = 0.0
    birth = ""
    pause_for = ()
    route = None

    def __init__(self, request, history=(), *, can_reset=True, dies_after=None):
        self.request = request
        self.history = list(history)
        self.can_reset = can_reset
        self.events = list(history)
        self.released = False
        self._dies_after = dies_after
        self._interruption = asyncio.get_running_loop().create_future()

    @property
    def final(self):
        assert [isinstance(event, Final) for event in self.events] == [False] * (len(self.events) - 1) + [
            True
        ]
        assert self.events[-1].text == "".join(self.shown)
        return self.events[-1]

    @property
    def shown(self):
        """The pieces of text that a reader is left with."""
        resets = [index for index, event in enumerate(self.events) if isinstance(event, ResetResponse)]
        since = self.events[resets[-1] if resets else 0 :]
        return [event.text for event in since if isinstance(event, TokenResponse) and event.text]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def interrupt(self, why):
        if not self._interruption.done():
            self._interruption.set_result(why)

    async def send(self, event):
        self._store(event)
        await asyncio.sleep(0)

    async def commit(self, event):
        stored = self._store(event)
        await asyncio.sleep(0)
        if not stored or self._is_lost:
            raise JobLost

    async def interrupted(self):
        return await asyncio.shield(self._interruption)

    async def release(self, *, force=False):
        if self.can_reset:
            self.released = True
            self.interrupt(Interruption.LOST)
        return self.released

    @property
    def _is_lost(self):
        return self._interruption.done() and self._interruption.result() is Interruption.LOST

    def _store(self, event):
        if self._is_lost:
            return False
        self.events.append(decode_event(event.type, encode_event(event), event.request_id))
        if len(self.events) == self._dies_after:
            self.interrupt(Interruption.LOST)
        return True


@dataclass
class Script(Backend):
    """Writes `model`, a list of tokens or a function from the request to one, and then an EOS.

    Each request takes one of `faults`: a number of tokens, and then an error, `HANG`, or `None` to just end.
    """

    model: object
    continues_from: str | None = "ids"
    options: tuple = ("seed", "temperature")
    input: str = "text"
    fingerprint: str = "script"
    limits: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    open_streams: int = 0
    sent: int = 0
    down: Exception | None = None

    async def ready(self):
        if self.down:
            raise self.down
        return Capabilities(
            input=self.input,
            options=frozenset(self.options),
            continues_from=self.continues_from,
            fingerprint=self.fingerprint,
            **self.limits,
        )

    async def stream(self, request):
        assert self.continues_from or not request.generated
        assert self.limits.get("continues_reasoning") or not request.reasoning
        assert request.remaining_tokens > 0
        self.requests.append(request)
        after, fault = self.faults.pop(0) if self.faults else (None, None)
        self.open_streams += 1
        try:
            written = self.model(request) if callable(self.model) else self.model
            for count, response in enumerate(self._responses(written, request)):
                if count == after:
                    if fault is None:
                        return
                    if fault is HANG:
                        await asyncio.Event().wait()
                    raise fault
                self.sent += 1
                yield response
                await asyncio.sleep(0)
        finally:
            self.open_streams -= 1

    def _responses(self, written, request):
        ending = written[-1] if written and isinstance(written[-1], StreamDetails) else None
        tokens = [
            Token(text=item) if isinstance(item, str) else item for item in written if item is not ending
        ]
        start = len(request.reasoning)
        if request.generated:
            start = sum(token.reasoning for token in tokens) + len(request.generated)
            if self.continues_from == "text":
                assert request.generated[-1].text, "text cannot hold half a character"
        tokens = [*tokens, *([] if ending else [EOS])][start : start + request.remaining_tokens]
        for count, token in enumerate(tokens, 1):
            copy = Token(text=token.text, special=token.special, reasoning=token.reasoning, id=start + count)
            reason = "eos_token" if token is EOS else "length"
            is_last = count == len(tokens) and not ending
            details = StreamDetails(generated_tokens=count, finish_reason=reason) if is_last else None
            yield GenerateStreamResponse(token=copy, details=details)
        if ending:
            yield GenerateStreamResponse(details=ending)


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Weather:
    """A tool, and the toolbox that holds it."""

    def __init__(self):
        self.spec = ToolSpec(name="weather", description="The weather in a city.", parameters=CITY)
        self.runs = []
        self.behaviour = None

    def configure(self, **changes):
        self.spec = self.spec.model_copy(update=changes)

    async def __call__(self, arguments, context):
        self.runs.append((arguments, context))
        return await self.behaviour(arguments) if self.behaviour else f"Sunny in {arguments['city']}"

    async def select(self, request):
        if request.parameters.plugins != ["weather"]:
            raise UnknownTool("plugins: no such tool")
        return SelectedTools({"weather": self})


async def services(backend, *, template=None, **parts):
    prompter = Prompter(template or CHATML)
    monitor = BackendMonitor(backend, await backend.ready())
    return ReplyServices(monitor=monitor, prompter=prompter, **{"timeouts": QUICK, **parts})


async def start(job, backend, **parts):
    """The reply, and the task that runs it."""
    reply = ReplyRun(await services(backend, **parts), job)
    return reply, asyncio.create_task(reply.run())


async def answer(job, backend, **parts):
    job = MemoryJob(job) if isinstance(job, WorkRequest) else job
    await soon((await start(job, backend, **parts))[1])
    return job


async def taken_over(request, backend, *, after, successor=None, **parts):
    """The job as a second worker leaves it, when the first died after so many events."""
    first = await answer(MemoryJob(request, dies_after=after), backend, **parts)
    assert len(first.events) == after
    return await answer(MemoryJob(request, first.events), successor or backend, **parts)
