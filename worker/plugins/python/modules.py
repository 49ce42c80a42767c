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
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from loguru import logger
from pydantic import ValidationError

from worker.errors import ConfigError, describe_validation
from worker.plugins.decorators import ToolMark, mark_of, unused_name
from worker.plugins.python.functions import FunctionHook, FunctionTool
from worker.plugins.python.signatures import Arguments, named_parameters
from worker.plugins.sources import Plugin, Source, split_attribute
from worker.plugins.threads import PluginLoop
from worker.telemetry.logs import log_exception

ENTRY_POINTS = "chat_worker.plugins"
TEARDOWN_TIMEOUT = 10.0


def installed_plugins() -> str:
    """The names of the installed plugins, for a message."""
    return ", ".join(sorted(entry_points(group=ENTRY_POINTS).names))


def _import_target(source: Source) -> object:
    """The module, class or function that the source names."""
    place, attribute = split_attribute(source.target)
    with _as_config_error(source, "importing it"):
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
async def open_python(source: Source) -> AsyncIterator[Plugin]:
    """Load the marked functions of a source, and the marked methods of its classes.

    Each such class is made once, and entered if it is a context manager. Raises `ConfigError`.
    """
    members = _members(_import_target(source) if source.imported is None else source.imported)
    if not members:
        raise source.error("nothing in it is marked with @tool or @hook.")
    classes = [member for member in members if inspect.isclass(member)]
    settings = _settings(source, classes)
    with closing(PluginLoop(source.name)) as loop:
        async with _instances(source, settings, loop) as instances:
            functions: list[Callable[..., Any]] = []
            for member in members:
                if inspect.isclass(member):
                    functions += [getattr(instances[member], name) for name in _marked_methods(member)]
                else:
                    functions.append(member)
            yield _assemble(source, functions, loop)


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
    raise source.error(f"there is no such module or installed plugin. Installed: {installed_plugins()}.")


def _search_last(folder: Path) -> None:
    """Put a folder at the end of the import path, where it cannot hide an installed module."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _members(target: object) -> list[Any]:
    """Marked functions and the classes that have some, in the order written. A base class is left out."""
    values = vars(target).values() if isinstance(target, ModuleType) else [target]
    marked = [value for value in values if (_marked_methods(value) if _is_class(value) else mark_of(value))]
    found = {id(value): value for value in marked}
    bases = {id(base) for value in found.values() if _is_class(value) for base in value.__mro__[1:]}
    return [value for key, value in found.items() if key not in bases]


def _is_class(value: object) -> TypeGuard[type]:
    return issubclass(type(value), type)  # `isinstance` would wake a lazy proxy.


def _marked_methods(cls: type) -> list[str]:
    attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return [name for name, value in attributes.items() if mark_of(value)]


def _settings(source: Source, classes: list[type]) -> dict[type, dict[str, Any]]:
    """The arguments for each class's constructor, whose parameters are the plugin's options."""
    with _as_config_error(source, "reading its options"):
        parameters = {cls: named_parameters(cls) for cls in classes}
        source.check_options({parameter.name for own in parameters.values() for parameter in own})
        settings: dict[type, dict[str, Any]] = {cls: {} for cls in classes}
        for cls, own in parameters.items():
            for parameter in own:
                if parameter.name in source.options:
                    settings[cls] |= _read_option(source, parameter)
                elif parameter.default is parameter.empty:
                    raise source.error(f"it needs --tool-option {source.name}.{parameter.name}=VALUE.")
        return settings


def _read_option(source: Source, parameter: inspect.Parameter) -> dict[str, Any]:
    """One option by its name, converted to the parameter's type."""
    arguments, text = Arguments([parameter]), source.options[parameter.name]
    try:
        return arguments.read({parameter.name: text})
    except ValidationError as error:
        with suppress(ValueError):  # A list or an object is written as JSON.
            return arguments.read({parameter.name: json.loads(text)})
        raise source.error(f"option {describe_validation(error)}.") from None


@asynccontextmanager
async def _instances(
    source: Source, settings: dict[type, dict[str, Any]], loop: PluginLoop
) -> AsyncIterator[dict[type, object]]:
    """An instance of each class, set up and torn down on the plugin's own event loop."""
    ready, over = Future[dict[type, object]](), Future[None]()

    async def live() -> None:
        """One task enters and leaves, as task groups and cancel scopes demand."""
        async with AsyncExitStack() as stack:
            instances = {}
            for cls, arguments in settings.items():
                instances[cls] = instance = cls(**arguments)
                if hasattr(instance, "__aenter__"):
                    await stack.enter_async_context(instance)
                elif hasattr(instance, "__enter__"):
                    stack.enter_context(instance)
            ready.set_result(instances)
            await asyncio.wrap_future(over)

    lifetime = asyncio.create_task(loop.run(live))
    try:
        outcomes: list[asyncio.Future[Any]] = [lifetime, asyncio.wrap_future(ready)]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            with _as_config_error(source, "its set-up"):
                lifetime.result()
        yield ready.result()
    finally:
        if ready.done():
            if not over.done():
                over.set_result(None)
            await asyncio.wait([lifetime], timeout=TEARDOWN_TIMEOUT)
            if not lifetime.done():
                logger.warning("The plugin {} did not tear down within {:g} s", source.name, TEARDOWN_TIMEOUT)
            elif not lifetime.cancelled() and (error := lifetime.exception()):
                log_exception(f"The teardown of the plugin {source.name} failed", error)
        lifetime.cancel()


def _assemble(source: Source, functions: list[Callable[..., Any]], loop: PluginLoop) -> Plugin:
    tools = []
    hooks: dict[str, tuple[str, FunctionHook]] = {}
    for function in functions:
        try:
            if isinstance(mark := mark_of(function), ToolMark):
                tools.append(FunctionTool(function, mark, loop))
            elif mark is not None:
                name = unused_name(f"{source.name}.{function.__name__}", hooks.__contains__)
                hooks[name] = mark.stage, FunctionHook(name, function, mark, loop)
        except (TypeError, ValueError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise source.error(f"{function.__name__} cannot be used: {reason}.") from None
    return Plugin(source, tools, list(hooks.values()))


@contextmanager
def _as_config_error(source: Source, doing: str) -> Iterator[None]:
    """Report an error in the plugin's code with its message and place. No chat has reached it yet."""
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
