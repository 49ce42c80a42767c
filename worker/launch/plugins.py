"""Loads the operator's tools and hooks."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from worker.plugins.base import Hooks, Toolbox
from worker.settings import Settings


@dataclass(frozen=True)
class Plugins:
    toolbox: Toolbox | None
    tool_names: tuple[str, ...]
    hooks: Hooks


@asynccontextmanager
async def open_plugins(settings: Settings) -> AsyncIterator[Plugins]:
    async with AsyncExitStack() as stack:
        before_prompt = []
        if settings.safety_url:
            from worker.plugins.safety import SafetyHook

            before_prompt.append(await stack.enter_async_context(SafetyHook(settings.safety_url)))
        yield Plugins(None, (), Hooks(before_prompt=before_prompt))
