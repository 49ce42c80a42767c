"""`chat-worker doctor`: tries each part of a worker's set-up as a worker would, without taking a job."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Literal

import typer

from worker.backends.base import Backend
from worker.cli.flags import with_settings
from worker.coordinators.redis.coordinator import eviction_warning
from worker.errors import ChatWorkerError, ConfigError, HookFailed
from worker.interface import Capabilities, GenerateStreamParameters, GenerateStreamRequest
from worker.launch.coordinator import reach_redis, with_model_config
from worker.launch.model import load_template, open_backend, runs_locally
from worker.launch.plugins import open_plugins
from worker.launch.process import run_async
from worker.prompting.builder import PromptRequest
from worker.prompting.prompter import Prompter
from worker.protocol import Message, WorkParameters
from worker.settings import Settings, WorkerSettings, groups

CONNECT_TIMEOUT = 5.0


@with_settings(WorkerSettings, groups.GpuSettings, groups.OpenAssistantSettings, old_names=True)
def doctor(settings: Settings) -> None:
    """Check what `run` would use, and say how to fix what is wrong. It takes no job."""
    level = settings.log_level if "log_level" in settings.model_fields_set else "error"
    if not run_async(_report(settings), settings.model_copy(update={"log_level": level})):
        raise typer.Exit(1)


async def _report(settings: Settings) -> bool:
    healthy = True
    async for finding in examine(settings):
        print(f"{finding.verdict:4}  {finding.part:11}  {finding.detail}", flush=True)
        healthy &= finding.verdict != "FAIL"
    return healthy


@dataclass(frozen=True)
class Finding:
    part: str
    verdict: Literal["ok", "warn", "FAIL", "skip"]
    detail: str


async def examine(settings: Settings) -> AsyncIterator[Finding]:
    """One part's failure does not keep the others from being tried, unless they need it."""
    async with AsyncExitStack() as stack:
        checkup = _Checkup(settings, stack)
        checks: dict[str, Callable[[], Awaitable[str | None]]] = {
            "settings": checkup.settings,
            "coordinator": checkup.open_assistant if settings.is_open_assistant else checkup.redis,
            "tools": checkup.tools,
            **({"safety": checkup.safety} if settings.safety_url else {}),
            "device": checkup.device,
            "backend": checkup.backend,
            "model": checkup.model,
        }
        for part, check in checks.items():
            try:
                detail = await check()
                yield Finding(
                    part, "skip" if detail is None else "ok", detail or "The backend has to work first."
                )
            except ChatWorkerError as error:
                yield Finding(part, "FAIL", str(error))
            while checkup.warnings:
                yield Finding(part, "warn", checkup.warnings.pop(0))


class _Checkup:
    """Each check says what it found, or raises an error that says what to change."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.warnings: list[str] = []
        self._settings = settings
        self._stack = stack
        self._backend: tuple[Backend, Capabilities] | None = None

    async def settings(self) -> str:
        given = sorted(self._settings.model_fields_set)
        self._settings = with_model_config(self._settings)
        return f"Given: {', '.join(given)}." if given else "All are at their defaults."

    async def redis(self) -> str:
        info = await reach_redis(self._settings)
        if warning := eviction_warning(info):
            self.warnings.append(warning)
        if info.get("aof_enabled") == "0":
            self.warnings.append("A restart of Redis would lose jobs and replies. Set appendonly to yes.")
        return f"Redis {info.get('redis_version', '')} answers."

    async def open_assistant(self) -> str:
        from worker.coordinators.oasst.key_trial import KeyTrial

        url = self._settings.coordinator or ""
        await KeyTrial(url, self._settings.coordinator_key or "").check()
        return "The Open-Assistant server takes connections, and does not refuse the key."

    async def safety(self) -> str:
        from worker.coordinators.oasst.safety import SafetyHook

        async with SafetyHook(self._settings.safety_url or "") as hook:
            try:
                await hook.check()
            except HookFailed as error:
                raise ConfigError(f"{error} Check --safety-url (SAFETY_SERVER_URL).") from None
        return "It classifies a message."

    async def tools(self) -> str:
        async with open_plugins(self._settings) as plugins:
            return ", ".join(plugins.tool_names) or "None is enabled."

    async def device(self) -> str:
        if not runs_locally(self._settings):
            return "None is needed, since the model does not run in this process."
        from worker.engine.devices import choose_devices, free_memory

        devices = choose_devices(self._settings.device)
        return (
            ", ".join(f"{device} with {free_memory(device) / 2**30:.1f} GiB free" for device in devices) + "."
        )

    async def backend(self) -> str:
        settings = self._settings
        if "startup_timeout" not in settings.model_fields_set:
            settings = settings.model_copy(update={"startup_timeout": CONNECT_TIMEOUT})
        _, capabilities = self._backend = await self._stack.enter_async_context(open_backend(settings))
        if capabilities.continues_from is None:
            self.warnings.append("It cannot continue a reply, so a takeover generates the reply again.")
        context = capabilities.max_total_tokens
        return f"It serves {capabilities.model_id or 'a model'}" + (
            f" with {context} tokens of context." if context else "."
        )

    async def model(self) -> str | None:
        if self._backend is None:
            return None
        backend, capabilities = self._backend
        template = await load_template(self._settings, capabilities)
        prompter = Prompter(template, max_total=self._settings.max_context)
        self._stack.callback(prompter.close)
        question = PromptRequest(input=[Message(role="user", content="Hi")], parameters=WorkParameters())
        request = GenerateStreamRequest(
            inputs=(await prompter.build(question, capabilities)).inputs,
            parameters=GenerateStreamParameters(max_new_tokens=2, do_sample=False),
        )
        try:
            async with (
                asyncio.timeout(self._settings.first_token_timeout),
                aclosing(backend.stream(request)) as stream,
            ):
                await anext(stream, None)
        except TimeoutError:
            raise ConfigError(
                "It made no token in time. Check the server, or raise --first-token-timeout."
            ) from None
        if capabilities.input == "messages":
            return "It answers a chat, and its server applies the template."
        if template.is_fallback:
            self.warnings.append("It has no chat template. If oasst is not its format, give --chat-template.")
        return f"It answers a chat, with {template.name} template."
