"""Puts one worker together."""

import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from loguru import logger

from worker.errors import ConfigError
from worker.launch.coordinator import create_coordinator, model_config_of, reach_redis, with_model_config
from worker.launch.model import load_template, open_backend, runs_locally
from worker.launch.plugins import open_plugins
from worker.prompting.prompter import Prompter
from worker.reply.monitor import BackendMonitor
from worker.reply.run import ReplyServices
from worker.reply.runner import Runner
from worker.reply.watchdog import Timeouts
from worker.settings import Settings


@dataclass(frozen=True)
class Worker:
    """A worker that is set up, and takes jobs once its runner is run."""

    runner: Runner
    served_name: str
    tool_names: tuple[str, ...]


@asynccontextmanager
async def open_worker(settings: Settings) -> AsyncIterator[Worker]:
    """Set up a worker, checking first what is quick to check. Raises `ConfigError`."""
    settings = with_model_config(settings)
    if (config := model_config_of(settings)) is None:
        await reach_redis(settings)
    async with AsyncExitStack() as stack:
        toolbox = await stack.enter_async_context(open_plugins(settings))
        if tool_names := tuple(toolbox.tools):
            logger.info("Tools: {}", ", ".join(tool_names))
        backend, capabilities = await stack.enter_async_context(open_backend(settings))
        if (served_name := settings.served_name or settings.model or capabilities.model_id) is None:
            raise ConfigError("The server does not say which model it runs. Name it with --model.")

        slots = min(settings.concurrency, capabilities.max_concurrency or settings.concurrency)
        settings = settings.model_copy(update={"concurrency": slots})
        template = await load_template(settings, capabilities)
        max_input = config.max_input_length if config else None
        prompter = Prompter(template, max_input=max_input, max_total=settings.max_context)
        stack.callback(prompter.close)
        timeouts = Timeouts(
            first_token=settings.first_token_timeout,
            stall=settings.stall_timeout,
            retry=settings.retry_timeout,
        )
        services = ReplyServices(
            monitor=BackendMonitor(backend, capabilities),
            prompter=prompter,
            model=served_name,
            toolbox=toolbox,
            hooks=toolbox.hooks,
            timeouts=timeouts,
            model_defaults=settings.model_defaults,
            max_result_chars=settings.max_result_chars,
            approval_timeout=settings.approval_timeout,
        )
        coordinator = create_coordinator(
            settings,
            served_name,
            toolbox.names_by_plugin(),
            capabilities.media,
            template.turn_markers,
            asking_tools=[name for name, tool in toolbox.tools.items() if tool.spec.approval],
        )
        await stack.enter_async_context(coordinator)
        margin = 0 if runs_locally(settings) else math.ceil(settings.concurrency * settings.takeover_margin)
        runner = Runner(
            coordinator,
            services,
            concurrency=settings.concurrency,
            drain_timeout=settings.drain_timeout,
            margin=margin,
        )
        logger.info("Serving {} with {} slots", served_name, settings.concurrency)
        yield Worker(runner, served_name, tool_names)
