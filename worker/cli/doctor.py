"""`chat-worker doctor`: tries each part of a worker's set-up as a worker would, without taking a job."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing

import typer

from worker.backends.base import Backend
from worker.cli.flags import with_settings
from worker.errors import ChatWorkerError, ConfigError, HookFailed
from worker.interface import Capabilities, GenerateStreamParameters, GenerateStreamRequest
from worker.launch.coordinator import reach_redis, with_model_config
from worker.launch.model import load_template, open_backend, runs_locally
from worker.launch.plugins import open_plugins
from worker.launch.process import run_async
from worker.prompting.prompt import PromptRequest
from worker.prompting.prompter import Prompter
from worker.protocol import Message, WorkParameters
from worker.settings import Settings, WorkerSettings, groups

CONNECT_TIMEOUT = 5.0


@with_settings(WorkerSettings, groups.GpuSettings, groups.OpenAssistantSettings, old_names=True)
def doctor(settings: Settings) -> None:
    """Check what `run` would use, and say how to fix what is wrong. It takes no job."""
    if not run_async(_run_checks(settings), settings.with_defaults(log_level="error")):
        raise typer.Exit(1)


async def _run_checks(settings: Settings) -> bool:
    """Print a line for each part, and return whether all work. One failure does not stop the others."""
    is_healthy = True
    async with AsyncExitStack() as stack:
        checks = _Checks(settings, stack)
        for part, check in checks.by_part().items():
            try:
                found = await check()
                _report(part, "ok" if found else "skip", found or "The backend has to work first.")
            except ChatWorkerError as error:
                _report(part, "FAIL", str(error))
                is_healthy = False
            while checks.warnings:
                _report(part, "warn", checks.warnings.pop(0))
    return is_healthy


def _report(part: str, verdict: str, detail: str) -> None:
    print(f"{verdict:4}  {part:11}  {detail}", flush=True)


class _Checks:
    """A check for each part. Each says what it found, or raises an error that says what to change."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.warnings: list[str] = []
        self._settings = settings
        self._stack = stack
        self._backend: tuple[Backend, Capabilities] | None = None

    def by_part(self) -> dict[str, Callable[[], Awaitable[str | None]]]:
        """The checks in order. One that returns `None` was skipped."""
        return {
            "settings": self.settings,
            "coordinator": self.open_assistant if self._settings.is_open_assistant else self.redis,
            "tools": self.tools,
            **({"safety": self.safety} if self._settings.safety_url else {}),
            "device": self.device,
            "backend": self.backend,
            "model": self.model,
        }

    async def settings(self) -> str:
        given = sorted(self._settings.model_fields_set)
        self._settings = with_model_config(self._settings)
        return f"Given: {', '.join(given)}." if given else "All are at their defaults."

    async def redis(self) -> str:
        report = await reach_redis(self._settings)
        info = report.info
        self.warnings += report.warnings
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
        async with open_plugins(self._settings) as toolbox:
            return ", ".join(toolbox.tools) or "None is enabled."

    async def device(self) -> str:
        if not runs_locally(self._settings):
            return "None is needed, since the model does not run in this process."
        from worker.engine.devices import choose_devices, free_memory

        free = {device: free_memory(device) / 2**30 for device in choose_devices(self._settings.device)}
        return ", ".join(f"{device} with {size:.1f} GiB free" for device, size in free.items()) + "."

    async def backend(self) -> str:
        settings = self._settings.with_defaults(startup_timeout=CONNECT_TIMEOUT)
        _, capabilities = self._backend = await self._stack.enter_async_context(open_backend(settings))
        if capabilities.continues_from is None:
            self.warnings.append("It cannot continue a reply, so a takeover generates the reply again.")
        context = capabilities.max_total_tokens
        size = f" with {context} tokens of context" if context else ""
        return f"It serves {capabilities.model_id or 'a model'}{size}."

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
        timeout = self._settings.first_token_timeout
        try:
            async with asyncio.timeout(timeout), aclosing(backend.stream(request)) as stream:
                await anext(stream, None)
        except TimeoutError:
            advice = "Check the server, or raise --first-token-timeout."
            raise ConfigError(f"It made no token in time. {advice}") from None
        if capabilities.input == "messages":
            return "It answers a chat, and its server applies the template."
        if template.is_fallback:
            self.warnings.append("It has no chat template. If oasst is not its format, give --chat-template.")
        return f"It answers a chat, with {template.name} template. {template.description}"
