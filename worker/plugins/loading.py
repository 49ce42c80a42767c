"""Opens what the operator named, and nothing else."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from worker.plugins.sources import Plugin, Source
from worker.plugins.toolbox import PluginToolbox


@asynccontextmanager
async def open_toolbox(sources: Sequence[Source], *, by_url: bool = False) -> AsyncIterator[PluginToolbox]:
    async with AsyncExitStack() as stack:
        plugins = [await stack.enter_async_context(_open(source)) for source in sources]
        yield PluginToolbox(plugins, by_url=by_url)


def _open(source: Source) -> AbstractAsyncContextManager[Plugin]:
    from worker.plugins.modules import import_target, open_python

    return open_python(source, import_target(source))
