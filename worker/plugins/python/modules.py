"""Loads a plugin that is written in Python."""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from loguru import logger
from pydantic import ValidationError

from worker.errors import ConfigError, describe_validation
from worker.plugins.base import Hooks
from worker.plugins.decorators import ToolMark, mark_of, unused_name
from worker.plugins.python.functions import FunctionHook, FunctionTool
from worker.plugins.python.signatures import Arguments, named_parameters
from worker.plugins.sources import Plugin, Source, split_attribute
from worker.plugins.threads import PluginLoop
from worker.telemetry.logs import log_exception

ENTRY_POINTS = "chat_worker.plugins"
TEARDOWN_TIMEOUT = 10.0


def import_target(source: Source) -> object:
    """The module, class or function that the source names."""
    place, attribute = split_attribute(source.target)
    with _blaming(source, "importing it"):
        if place.endswith(".py") or Path(place).name != place:
            found = _import_file(source, Path(place).expanduser().resolve())
        elif points := entry_points(group=ENTRY_POINTS, name=place):
            if len({point.value for point in points}) > 1:
                raise source.error("several installed packages give a plugin of this name. Name its module.")
            found = next(iter(points)).load()
        else:
            found = _import_module(source, place)
    if attribute and not hasattr(found, attribute):
        raise source.error(f"it has nothing called {attribute}.")
    return getattr(found, attribute) if attribute else found


@asynccontextmanager
async def open_python(source: Source, target: object) -> AsyncIterator[Plugin]:
    """The marked functions in `target`, and the marked methods of its classes, each made and entered once."""
    members = _members(target)
    if not members:
        raise source.error("nothing in it is marked with @tool or @hook.")
    classes = [member for member in members if inspect.isclass(member)]
    settings = _settings(source, classes)
    loop = PluginLoop(source.name)
    try:
        async with _instances(source, settings, loop) as instances:
            functions: list[Callable[..., Any]] = []
            for member in members:
                if inspect.isclass(member):
                    functions += [getattr(instances[member], name) for name in _marked_methods(member)]
                else:
                    functions.append(member)
            yield _assemble(source, functions, loop)
    finally:
        loop.close()


def _import_file(source: Source, path: Path) -> ModuleType:
    if not path.exists():
        raise source.error(f"{path} does not exist.")
    if not path.is_file() or path.suffix != ".py":
        raise source.error(f"{path} is not a Python file.")
    # Under its own name, a file such as calendar.py would take the place of another module.
    name = f"_plugin_{source.name}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _search_last(path.parent)
    spec.loader.exec_module(module)
    return module


def _import_module(source: Source, name: str) -> ModuleType:
    if all(part.isidentifier() for part in name.split(".")):
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            _search_last(Path.cwd())
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    installed = ", ".join(sorted(entry_points(group=ENTRY_POINTS).names))
    raise source.error(f"there is no such module or installed plugin. Installed: {installed}.")


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _members(target: object) -> list[Any]:
    """Marked functions and the classes that have some, in the order written. A base class is left out."""
    values = vars(target).values() if isinstance(target, ModuleType) else [target]
    found = {
        id(value): value
        for value in values
        if (_marked_methods(value) if _is_class(value) else mark_of(value))
    }
    bases = {id(base) for value in found.values() if _is_class(value) for base in value.__mro__[1:]}
    return [value for key, value in found.items() if key not in bases]


def _is_class(value: object) -> TypeGuard[type]:
    return issubclass(type(value), type)  # `isinstance` would wake a lazy proxy.


def _marked_methods(cls: type) -> list[str]:
    attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return [name for name, value in attributes.items() if mark_of(value)]


def _settings(source: Source, classes: list[type]) -> dict[type, dict[str, Any]]:
    """Each class's options are the parameters of its constructor."""
    with _blaming(source, "reading its options"):
        parameters = {cls: named_parameters(cls) for cls in classes}
        source.check_options({parameter.name for own in parameters.values() for parameter in own})
        return {
            cls: {parameter.name: value for parameter in own for value in _setting(source, parameter)}
            for cls, own in parameters.items()
        }


def _setting(source: Source, parameter: inspect.Parameter) -> list[Any]:
    """Its value, or nothing where the constructor has a default of its own."""
    name, arguments = parameter.name, Arguments([parameter])
    if (text := source.options.get(name)) is None:
        if parameter.default is parameter.empty:
            raise source.error(f"it needs --tool-option {source.name}.{name}=VALUE.")
        return []
    try:
        return [arguments.read({name: text})[name]]
    except ValidationError as error:
        with suppress(ValueError):  # A list or an object is written as JSON.
            return [arguments.read({name: json.loads(text)})[name]]
        raise source.error(f"option {describe_validation(error)}.") from None


@asynccontextmanager
async def _instances(
    source: Source, settings: dict[type, dict[str, Any]], loop: PluginLoop
) -> AsyncIterator[dict[type, object]]:
    ready, over = Future[dict[type, object]](), Future[None]()

    async def live() -> None:
        """One task enters and leaves, as task groups and cancel scopes demand."""
        async with AsyncExitStack() as stack:
            instances = {}
            for cls, arguments in settings.items():
                instances[cls] = instance = cls(**arguments)
                if isinstance(instance, AbstractAsyncContextManager):
                    await stack.enter_async_context(instance)
                elif isinstance(instance, AbstractContextManager):
                    stack.enter_context(instance)
            ready.set_result(instances)
            await asyncio.wrap_future(over)

    life = asyncio.create_task(loop.run(live))
    try:
        outcomes: list[asyncio.Future[Any]] = [life, asyncio.wrap_future(ready)]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            with _blaming(source, "its set-up"):
                life.result()
        yield ready.result()
    finally:
        if ready.done():
            if not over.done():
                over.set_result(None)
            await asyncio.wait([life], timeout=TEARDOWN_TIMEOUT)
            if not life.done():
                logger.warning("The plugin {} did not tear down within {:g} s", source.name, TEARDOWN_TIMEOUT)
            elif not life.cancelled() and (error := life.exception()):
                log_exception(f"The teardown of the plugin {source.name} failed", error)
        life.cancel()


def _assemble(source: Source, functions: list[Callable[..., Any]], loop: PluginLoop) -> Plugin:
    tools = []
    hooks: dict[str, FunctionHook] = {}
    for function in functions:
        try:
            if isinstance(mark := mark_of(function), ToolMark):
                tools.append(FunctionTool(function, mark, loop))
            elif mark is not None:
                name = unused_name(f"{source.name}.{function.__name__}", hooks.__contains__)
                hooks[name] = FunctionHook(name, function, mark, loop)
        except (TypeError, ValueError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise source.error(f"{function.__name__} cannot be used: {reason}.") from None
    stages = {hook.stage for hook in hooks.values()}
    by_stage = {stage: [hook for hook in hooks.values() if hook.stage == stage] for stage in stages}
    return Plugin(source, tools, Hooks(**by_stage))


@contextmanager
def _blaming(source: Source, doing: str) -> Iterator[None]:
    """No chat has reached the plugin yet, so its author may see the whole message."""
    try:
        yield
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        logger.debug("{}", "".join(traceback.format_exception(error)))
        ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<")
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        message = " ".join(str(error).split())
        raise source.error(f"{doing} failed with {type(error).__name__}: {message}{place}") from None
