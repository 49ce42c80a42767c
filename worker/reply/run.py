"""Takes one job from its request to its final event: passes of the model, with rounds of calls between."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from worker.coordinators.base import Interruption, Job
from worker.errors import (
    ChatWorkerError,
    ContextOverflow,
    DeadlineExceeded,
    FatalError,
    InvalidRequest,
    JobLost,
    MediaRefused,
    NoAnswer,
    UnknownTool,
    UnsupportedOption,
)
from worker.interface import Capabilities, GenerateStreamParameters, GenerateStreamRequest
from worker.plugins.base import Hooks, SelectedTools, Toolbox
from worker.prompting.builder import can_force_call
from worker.prompting.prompt import Prompt, PromptRequest
from worker.prompting.prompter import Prompter
from worker.protocol import AttemptStarted, Final, GeneratedTextResponse, Message, ResetResponse, media_in
from worker.protocol.schema_size import check_schemas
from worker.protocol.state import PASS_SEPARATOR
from worker.reply import hooks
from worker.reply.counting import count_prompt
from worker.reply.gate import Gate
from worker.reply.generation import Generation
from worker.reply.journal import Journal
from worker.reply.monitor import BackendMonitor
from worker.reply.observer import observe
from worker.reply.options import TEMPLATE_OPTIONS, negotiate, unset_options, without
from worker.reply.output import OutputParser
from worker.reply.recorder import PassPlan
from worker.reply.tools.caller import MAX_RESULT_CHARS
from worker.reply.tools.round import ToolRound
from worker.reply.tools.toolset import Toolset
from worker.reply.watchdog import Timeouts
from worker.telemetry.logs import log_exception, masking
from worker.telemetry.traces import span

APPROVAL_TIMEOUT = 86400.0
_NO_MORE_CALLS = "\n\nNo more tools can be used. Answer now."


@dataclass(frozen=True, kw_only=True)
class ReplyServices:
    """What all of a worker's replies share."""

    monitor: BackendMonitor
    prompter: Prompter
    model: str = ""
    """The served name, for traces."""
    toolbox: Toolbox | None = None
    hooks: Hooks = field(default_factory=Hooks)
    timeouts: Timeouts = field(default_factory=Timeouts)
    model_defaults: bool = True
    """Whether a sampling option that a request leaves out gets the model's default. If not, it is off."""
    max_result_chars: int = MAX_RESULT_CHARS
    approval_timeout: float = APPROVAL_TIMEOUT


class ReplyRun:
    """This worker's part of one reply, which starts from whatever the job's log holds."""

    def __init__(self, services: ReplyServices, job: Job) -> None:
        self._services = services
        self._capabilities = services.monitor.capabilities
        self._job = job
        self._journal = Journal(job)
        self._state = self._journal.state
        self._generation = Generation(self._journal, services.monitor, services.hooks, services.timeouts)
        self._calling = asyncio.Lock()

    @property
    def is_retrying(self) -> bool:
        """Whether it is waiting to ask its backend again."""
        return self._generation.is_retrying

    @property
    def is_calling(self) -> bool:
        """Whether it is running tools."""
        return self._calling.locked()

    async def run(self) -> None:
        """End the job in exactly one final event, unless it pauses or is lost. Raises only `FatalError`."""
        with masking(self._journal.channel.mask.text), observe(self._journal, self._services.model) as record:
            if (final := await self._outcome()) is not None:
                record(final)
                if not self._services.hooks.after_reply:
                    await self._job.send(final)
                elif (ending := await self._commit_final(final)) is not None:
                    await hooks.after_reply(self._services.hooks, ending, self._job.request)

    async def hand_over(self, *, force: bool = False) -> None:
        """Leave the rest to another worker if the coordinator can, once no tool is running."""
        async with self._calling:
            await self._job.release(force=force)

    async def _outcome(self) -> Final | None:
        """The final event, or `None` if the job is no longer this worker's."""
        answer = asyncio.create_task(self._answer())
        interruption = asyncio.create_task(self._job.interrupted())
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
            return self._state.failure(error)
        except BaseException as error:  # A panic in a Rust extension is no `Exception`.
            log_exception("The reply failed", error)
            return self._state.failure(ChatWorkerError())

    async def _commit_final(self, final: Final) -> Final | None:
        """Store the final event. Returns how the reply really ended, or `None` if the job has moved."""
        with suppress(JobLost):
            await self._job.commit(final)
            return final
        with suppress(TimeoutError):
            async with asyncio.timeout(0):  # A cancel that came first is known by now.
                return self._final_after(await self._job.interrupted())
        return None

    def _final_after(self, interruption: Interruption) -> Final | None:
        if interruption is Interruption.EXPIRED:
            return self._state.failure(DeadlineExceeded())
        return self._state.success("cancelled") if interruption is Interruption.CANCELLED else None

    async def _answer(self) -> GeneratedTextResponse:
        services, request, capabilities = self._services, self._job.request, self._capabilities
        parameters, dropped = self._options()
        if request.parameters.tools or request.parameters.grammar:
            # An older client has not checked them.
            await asyncio.to_thread(check_schemas, request.parameters)
        toolset, dropped_tools = await self._toolset()
        if request.parameters.input_is_ids:
            request = request.model_copy(update={"input": await services.prompter.decode(request.input)})
        input = await hooks.before_prompt(services.hooks, request, self._journal, services.prompter.render)
        if lacking := media_in(input) - capabilities.media:
            raise UnsupportedOption(f"this model's backend takes no {min(lacking)}", field="input")
        if request.parameters.count_only:
            usage = await count_prompt(services.prompter, self._next_prompt(input, toolset), capabilities)
            return replace(self._state.success("length"), usage=usage)
        while (final := await self._after_pass(toolset, parameters.max_new_tokens)) is None:
            attempt = AttemptStarted(
                request_id=request.id,
                fingerprint=capabilities.fingerprint,
                model=capabilities.model_id,
                seed=parameters.seed,
                dropped_options=(*dropped, *dropped_tools),
            )
            try:
                await self._make_pass(self._next_prompt(input, toolset), parameters, toolset, attempt)
            except MediaRefused:
                if media_in(input) or not self._capabilities.media:
                    raise
                self._capabilities = replace(self._capabilities, media=frozenset())
            except UnsupportedOption as error:
                # Some servers show only by refusing a request that they lack one of these.
                if error.field not in self._capabilities.options & {*TEMPLATE_OPTIONS, "tools"}:
                    raise
                self._capabilities = replace(
                    self._capabilities, options=self._capabilities.options - {error.field}
                )
                parameters, dropped = self._options()
        return final

    def _options(self) -> tuple[GenerateStreamParameters, list[str]]:
        """The backend's options, without those that go into the prompt, and the hints that are dropped."""
        request, prompter = self._job.request, self._services.prompter
        is_raw, takes_messages = isinstance(request.input, str), self._capabilities.input == "messages"
        in_prompt = set() if is_raw or takes_messages else set(TEMPLATE_OPTIONS)
        if prompter.can_count and (is_raw or not takes_messages):
            in_prompt.add("truncate")
        in_backend = self._capabilities.options - TEMPLATE_OPTIONS if is_raw else self._capabilities.options
        parameters, dropped = negotiate(request, in_backend | in_prompt)
        # A server's template prints its arguments as they are, so they could forge a turn.
        arguments = prompter.template.escaper.data(parameters.chat_template_kwargs)
        return without(parameters.model_copy(update={"chat_template_kwargs": arguments}), in_prompt), dropped

    @property
    def _takes_images(self) -> bool:
        return "image" in self._capabilities.media

    @property
    def _rounds(self) -> int:
        """How many passes have ended in calls."""
        return sum(bool(ending.calls) for ending in self._state.endings)

    async def _after_pass(self, toolset: Toolset, budget: int) -> GeneratedTextResponse | None:
        """Act on how the last pass ended. Returns the final event, or `None` if a pass has to follow."""
        state = self._state
        if not state.endings:
            return None
        ending = state.endings[-1]
        if ending.finish_reason != "tool_calls":
            was_told_to_answer = self._rounds and not toolset.offered(self._rounds)
            ended_by_itself = ending.finish_reason == "eos_token"
            if was_told_to_answer and ended_by_itself and not state.turns()[-1].content.strip():
                raise NoAnswer
            return state.success(ending.finish_reason or "eos_token")
        async with self._calling:
            round = ToolRound(
                self._journal,
                toolset,
                self._services.hooks,
                takes_images=self._takes_images,
                max_result_chars=self._services.max_result_chars,
            )
            calls = await round.run(ending.calls, self._rounds - 1)
        if state.pending:
            await self._journal.pause(self._services.approval_timeout)
            raise JobLost("The reply has paused.")
        if calls:
            return state.success("tool_calls", calls)
        return state.success("length") if state.settled_tokens >= budget else None

    async def _toolset(self) -> tuple[Toolset, list[str]]:
        """The reply's tools, and the names of the options that ask for some in vain."""
        request, toolbox = self._job.request, self._services.toolbox
        plugins, is_raw = request.parameters.plugins, isinstance(request.input, str)
        wanted = [plugin for plugin in plugins if isinstance(plugin, str) or plugin.enabled]
        selection = SelectedTools(incomplete=bool(wanted))
        if wanted and not is_raw:
            if toolbox is not None:
                selection = await toolbox.select(request)
            elif any(isinstance(plugin, str) for plugin in wanted):
                raise UnknownTool("this worker has no tools", field="plugins")
        if selection.tools or request.parameters.tools:
            toolset = await asyncio.to_thread(Toolset, request, selection.tools, self._job.birth)
        else:
            toolset = Toolset(request, {})
        in_vain = {
            "plugins": selection.incomplete,
            "tools": is_raw and request.parameters.tools,
            "tool_choice": toolset.demands_call(0)
            and not can_force_call(self._services.prompter.template, self._capabilities),
        }
        return toolset, [name for name, dropped in in_vain.items() if dropped]

    def _next_prompt(self, input: str | list[Message], toolset: Toolset) -> PromptRequest:
        tools, endings = toolset.offered(self._rounds), self._state.endings
        *steps, _ = self._state.turns(with_images=self._takes_images)
        if steps and not tools:
            steps[-1] = steps[-1].map_text(lambda result: result + _NO_MORE_CALLS)
        owes_call = bool(endings) and not endings[-1].calls
        return PromptRequest(
            input=input if isinstance(input, str) else [*input, *steps],
            parameters=self._job.request.parameters,
            tools=tools,
            must_call=owes_call or toolset.demands_call(self._rounds),
            thought=self._journal.open_pass.thought,
        )

    async def _make_pass(
        self,
        wanted: PromptRequest,
        parameters: GenerateStreamParameters,
        toolset: Toolset,
        attempt: AttemptStarted,
    ) -> None:
        """Run one pass. If the backend refuses its prompt or its grammar, ask again for less."""
        capabilities, whole, passes = self._capabilities, wanted, len(self._state.endings)
        while len(self._state.endings) == passes:
            prompt = None
            try:
                prompt = await self._services.prompter.build(wanted, capabilities)
                await self._discard_if_misread(wanted, prompt)
                await self._journal.send(_announced(attempt, prompt, wanted, whole))
                with span("generate", kind="client"):
                    await self._generation.run(self._plan(wanted, prompt, parameters, toolset, capabilities))
                # If the pass goes on, its free request is over, or a reset has taken its thought back.
                wanted = replace(wanted, thought=self._journal.open_pass.text if prompt.gate else None)
            except ContextOverflow:
                if (shorter := wanted.halved()) is None:
                    raise
                wanted = shorter
            except InvalidRequest as error:
                is_for_a_call = prompt is not None and prompt.grammar not in (None, wanted.parameters.grammar)
                if not is_for_a_call or error.field in TEMPLATE_OPTIONS:
                    raise
                # Not every schema can be made a grammar. The call is still checked afterwards.
                capabilities = replace(capabilities, options=capabilities.options - {"grammar"})

    async def _discard_if_misread(self, wanted: PromptRequest, prompt: Prompt) -> None:
        """Retract the open pass if its worker read other markup, and showed what we would not have."""
        open_pass = self._journal.open_pass
        if open_pass.markup != prompt.markup and len(open_pass) and open_pass.thought is None:
            parser = self._new_parser(wanted, prompt)
            shown = "".join(parser.feed(token)[0] for token in open_pass.tokens())
            if shown != self._state.open_text.removeprefix(PASS_SEPARATOR):
                await self._journal.reset(ResetResponse(request_id=self._state.id))

    def _new_parser(self, wanted: PromptRequest, prompt: Prompt) -> OutputParser:
        stops, by_sentence = wanted.parameters.stop, bool(self._services.hooks.on_text)
        return OutputParser(
            stops,
            prompt.new_reader,
            by_sentence=by_sentence,
            muted=prompt.gate is not None,
            unescapes=prompt.has_escapes,
        )

    def _plan(
        self,
        wanted: PromptRequest,
        prompt: Prompt,
        parameters: GenerateStreamParameters,
        toolset: Toolset,
        capabilities: Capabilities,
    ) -> PassPlan:
        # A model that was never trained on tools learns little from an error, so it gets a grammar.
        can_remake = "grammar" in capabilities.options and prompt.is_prompted and not wanted.must_call
        new_reader, may_call = prompt.new_reader, prompt.gate == "thought_or_call"
        return PassPlan(
            reply_id=self._state.id,
            request=self._request(wanted, prompt, parameters),
            capabilities=capabilities,
            new_parser=partial(self._new_parser, wanted, prompt),
            accept_calls=partial(toolset.accept, rounds=self._rounds, can_remake=can_remake),
            prompt_is_counted=prompt.is_counted,
            new_gate=(lambda: Gate(new_reader(), may_call=may_call)) if prompt.gate and new_reader else None,
        )

    def _request(
        self, wanted: PromptRequest, prompt: Prompt, parameters: GenerateStreamParameters
    ) -> GenerateStreamRequest:
        spent = self._state.settled_tokens + self._journal.open_pass.thought_tokens
        budget = min(parameters.max_new_tokens - spent, prompt.max_new_tokens)
        changes: dict[str, object] = {"max_new_tokens": int(budget), "grammar": prompt.grammar}
        if wanted.tools or prompt.new_reader is not None:
            changes["stop"] = []  # A server would match them inside a call, or inside reasoning.
        if prompt.grammar != wanted.parameters.grammar:
            changes["ignore_eos"] = False
        route = self._job.route
        return GenerateStreamRequest(
            inputs=prompt.inputs,
            images=prompt.images,
            tenant=self._job.request.tenant,
            parameters=parameters.model_copy(update=changes),
            unset=unset_options(self._job.request) if self._services.model_defaults else frozenset(),
            seed_is_ours=wanted.parameters.seed in (None, -1),
            markers=prompt.markers,
            conversation=(route and route.name) or _opening(self._job.request.input),
            route=route,
            tools=prompt.server_tools,
            tool_choice=wanted.parameters.tool_choice if wanted.must_call else "auto",
            parallel_tool_calls=wanted.parameters.parallel_tool_calls,
        )


def _announced(
    attempt: AttemptStarted, prompt: Prompt, wanted: PromptRequest, whole: PromptRequest
) -> AttemptStarted:
    """The event that says which prompt a pass has. `wanted` is what was left of `whole` after refusals."""
    refused = 0 if isinstance(whole.input, str) else len(whole.input) - len(wanted.input)
    return replace(
        attempt,
        prompt_tokens=prompt.tokens if prompt.is_counted else None,
        estimated_prompt_tokens=None if prompt.is_counted else prompt.estimated_tokens,
        prompt_digest=prompt.digest,
        markup=prompt.markup,
        constrained=wanted.thought is not None,
        dropped_options=(*attempt.dropped_options, *prompt.dropped_options),
        dropped_messages=refused + prompt.dropped_messages,
    )


def _opening(input: str | list[Message]) -> str:
    """A chat up to its first user message, which every later turn repeats."""
    if isinstance(input, str):
        return ""
    end = next((index for index, message in enumerate(input) if message.role != "system"), 0)
    return "\n".join(message.content for message in input[: end + 1])
