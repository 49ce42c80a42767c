"""One job in, its events out."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from worker.backends.base import Backend
from worker.coordinators.base import Interruption, Job
from worker.errors import (
    ChatWorkerError,
    ContextOverflow,
    DeadlineExceeded,
    FatalError,
    InvalidRequest,
    JobLost,
    NoAnswer,
    UnknownTool,
    UnsupportedOption,
)
from worker.interface import Capabilities, GenerateStreamParameters, GenerateStreamRequest
from worker.plugins.base import Hooks, SelectedTools, Toolbox
from worker.prompting.builder import Prompt, PromptRequest, can_force_call
from worker.prompting.prompter import Prompter
from worker.protocol import AttemptStarted, Final, GeneratedTextResponse, Message, ToolCall
from worker.reply import hooks
from worker.reply.generation import Generation, Timeouts
from worker.reply.journal import Journal
from worker.reply.observer import observe
from worker.reply.options import negotiate
from worker.reply.tools.round import ToolRound
from worker.reply.tools.toolset import Toolset
from worker.telemetry.logs import log_exception
from worker.telemetry.traces import span

_NO_MORE_CALLS = "\n\nNo more tools can be used. Answer now."


@dataclass(frozen=True, kw_only=True)
class ReplyServices:
    """What all of a worker's replies share."""

    backend: Backend
    prompter: Prompter
    model: str = ""
    """Its name in traces."""
    toolbox: Toolbox | None = None
    hooks: Hooks = field(default_factory=Hooks)
    timeouts: Timeouts = field(default_factory=Timeouts)


class ReplyRun:
    """`on_trouble` is called whenever the backend fails in a way that may pass."""

    def __init__(
        self,
        services: ReplyServices,
        capabilities: Capabilities,
        job: Job,
        on_trouble: Callable[[], None] = lambda: None,
    ) -> None:
        self._services = services
        self._capabilities = capabilities
        self._job = job
        self._on_trouble = on_trouble
        self._journal = Journal(job)
        self._calling = asyncio.Lock()
        self._announced = False

    async def run(self) -> None:
        """End the job in exactly one final event, unless it is lost. Raises only `FatalError`."""
        with observe(self._journal, self._services.model) as record:
            if (final := await self._outcome()) is not None:
                record(final)
                await self._job.send(final)

    async def hand_over(self) -> None:
        """Leave the rest to another worker if the coordinator can, once no tool is running."""
        async with self._calling:
            await self._job.release()

    async def _outcome(self) -> Final | None:
        state = self._journal.state
        answer, interruption = (
            asyncio.create_task(self._answer()),
            asyncio.create_task(self._job.interrupted()),
        )
        try:
            await asyncio.wait([answer, interruption], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            interruption.cancel()
            await asyncio.wait([answer, interruption])

        if answer.cancelled() and not interruption.cancelled():
            return self._final_after(interruption.result())
        try:
            return answer.result()
        except JobLost:
            return None
        except FatalError:
            raise  # No final event, so that another worker can finish the reply.
        except ChatWorkerError as error:
            return state.failure(error)
        except BaseException as error:  # A panic in a Rust extension is no `Exception`.
            log_exception("The reply failed", error)
            return state.failure(ChatWorkerError())

    def _final_after(self, interruption: Interruption) -> Final | None:
        if interruption is Interruption.CANCELLED:
            return self._journal.state.success("cancelled")
        return (
            self._journal.state.failure(DeadlineExceeded()) if interruption is Interruption.EXPIRED else None
        )

    async def _answer(self) -> GeneratedTextResponse:
        services, journal, request = self._services, self._journal, self._job.request
        writes_prompt = isinstance(request.input, str) or self._capabilities.input != "messages"
        truncates = writes_prompt and services.prompter.can_count
        supported = {*self._capabilities.options, *(["truncate"] if truncates else [])}
        parameters, dropped = negotiate(request, supported)
        toolset, dropped_tools = await self._toolset()
        input = await hooks.before_prompt(services.hooks, journal, services.prompter.render)
        attempt = AttemptStarted(
            request_id=request.id,
            fingerprint=self._capabilities.fingerprint,
            seed=parameters.seed,
            dropped_options=(*dropped, *dropped_tools),
        )
        if truncates:
            parameters = parameters.model_copy(update={"truncate": None})

        while True:
            if (ending := journal.ending) is not None:
                if ending.finish_reason != "tool_calls":
                    was_told_to_answer = journal.rounds and not toolset.offered(journal.rounds)
                    if (
                        was_told_to_answer
                        and ending.finish_reason == "eos_token"
                        and not journal.last_turn_spoke
                    ):
                        raise NoAnswer
                    return journal.state.success(ending.finish_reason or "eos_token")
                if for_caller := await self._call_tools(toolset):
                    return journal.state.success("tool_calls", for_caller)
                if journal.state.tokens - journal.open_tokens >= parameters.max_new_tokens:
                    return journal.state.success("length")
            await self._make_pass(self._question(input, toolset), parameters, toolset, attempt)

    async def _toolset(self) -> tuple[Toolset, list[str]]:
        """The tools, and the names of the options that ask for some in vain."""
        request, toolbox = self._job.request, self._services.toolbox
        plugins, is_raw = request.parameters.plugins, isinstance(request.input, str)
        wanted = [plugin for plugin in plugins if isinstance(plugin, str) or plugin.enabled]
        selection = SelectedTools(incomplete=bool(wanted))
        if wanted and not is_raw:
            if toolbox is not None:
                selection = await toolbox.select(request)
            elif any(isinstance(plugin, str) for plugin in wanted):
                raise UnknownTool("plugins: this worker has no tools")
        if selection.tools or request.parameters.tools:
            toolset = await asyncio.to_thread(Toolset, request, selection.tools)
        else:
            toolset = Toolset(request, {})
        if request.parameters.grammar and toolset.offered(0) and "tools" not in self._capabilities.options:
            raise UnsupportedOption("grammar: this model's backend cannot combine one with tools.")
        in_vain = {
            "plugins": selection.incomplete,
            "tools": is_raw and request.parameters.tools,
            "tool_choice": toolset.demands_call(0)
            and not can_force_call(self._services.prompter.template, self._capabilities),
        }
        return toolset, [name for name, dropped in in_vain.items() if dropped]

    async def _call_tools(self, toolset: Toolset) -> list[ToolCall]:
        assert self._journal.ending is not None
        async with self._calling:
            return await ToolRound(self._journal, toolset, self._services.hooks).run(
                self._journal.ending.calls
            )

    def _question(self, input: str | list[Message], toolset: Toolset) -> PromptRequest:
        journal = self._journal
        tools = toolset.offered(journal.rounds)
        if steps := journal.state.steps:
            if not tools:
                steps[-1] = steps[-1].model_copy(update={"content": steps[-1].content + _NO_MORE_CALLS})
            input = input if isinstance(input, str) else [*input, *steps]
        owes_call = journal.ending is not None and not journal.ending.calls
        return PromptRequest(
            input=input,
            parameters=self._job.request.parameters,
            tools=tools,
            must_call=owes_call or toolset.demands_call(journal.rounds),
        )

    async def _make_pass(
        self,
        question: PromptRequest,
        parameters: GenerateStreamParameters,
        toolset: Toolset,
        attempt: AttemptStarted,
    ) -> None:
        capabilities = self._capabilities
        while True:
            prompt = None
            try:
                prompt = await self._services.prompter.build(question, capabilities)
                if not self._announced:
                    self._announced = True
                    await self._journal.send(replace(attempt, prompt_tokens=prompt.tokens))
                # A broken call is made again under a grammar, where there is one to be had.
                can_mend = "grammar" in capabilities.options and not (
                    question.must_call or prompt.server_tools
                )
                generation = Generation(
                    self._journal,
                    self._services.backend,
                    capabilities,
                    self._request(question, prompt, parameters),
                    prompt,
                    hooks=self._services.hooks,
                    vet=partial(toolset.vet, rounds=self._journal.rounds, sound_only=can_mend),
                    timeouts=self._services.timeouts,
                    on_trouble=self._on_trouble,
                )
                with span("generate", kind="client"):
                    return await generation.run()
            except ContextOverflow:
                if (shorter := question.halved()) is None:
                    raise
                question = shorter
            except InvalidRequest:
                if prompt is None or prompt.grammar is None:
                    raise
                # Not every schema can be made a grammar. The call is still checked afterwards.
                capabilities = replace(capabilities, options=capabilities.options - {"grammar"})

    def _request(
        self, question: PromptRequest, prompt: Prompt, parameters: GenerateStreamParameters
    ) -> GenerateStreamRequest:
        spent = self._journal.state.tokens - self._journal.open_tokens
        changes: dict[str, object] = {
            "max_new_tokens": int(min(parameters.max_new_tokens - spent, prompt.room))
        }
        if question.tools or prompt.new_reader is not None:
            changes["stop"] = []  # A server would match them inside a call, or inside reasoning.
        if prompt.grammar is not None:
            changes |= {"grammar": prompt.grammar, "ignore_eos": False}
        return GenerateStreamRequest(
            inputs=prompt.inputs,
            parameters=parameters.model_copy(update=changes),
            conversation=_opening(self._job.request.input),
            tools=prompt.server_tools,
            tool_choice=question.parameters.tool_choice if question.must_call else "auto",
            parallel_tool_calls=question.parameters.parallel_tool_calls,
        )


def _opening(input: str | list[Message]) -> str:
    """A chat up to its first user message, which every later turn repeats."""
    if isinstance(input, str):
        return ""
    end = next((index for index, message in enumerate(input) if message.role != "system"), 0)
    return "\n".join(message.content for message in input[: end + 1])
