"""From settings to a backend that is ready, and the chat template that goes with it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from typing import TYPE_CHECKING, TypeVar

from loguru import logger

from worker._util.backoff import jittered_delays
from worker.backends.base import Backend, BackendOptions
from worker.backends.registry import create_backend
from worker.coordinators.redis.writer import GATHER_TIME
from worker.errors import BackendError, ConfigError
from worker.interface import Capabilities
from worker.net.endpoint import parse_url, printable
from worker.prompting.template import ChatTemplate
from worker.prompting.tokenizer import load_tokenizer
from worker.settings import Settings
from worker.settings.groups import DEFAULT_MODEL

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


def runs_locally(settings: Settings) -> bool:
    return settings.backend == "local" or (settings.backend is None and not settings.backend_url)


def backend_options(settings: Settings) -> BackendOptions:
    if runs_locally(settings) and settings.backend_url:
        raise ConfigError("The local backend takes no --backend-url.")
    has_login = settings.backend_user is not None or settings.backend_password is not None
    same_name = {field.name for field in fields(BackendOptions)} - {"model"}
    return BackendOptions(
        **settings.model_dump(include=same_name),
        model=settings.model or (DEFAULT_MODEL if runs_locally(settings) else None),
        settings=settings.backend_option,
        urls=tuple(settings.backend_url),
        route=settings.backend_route,
        headers=settings.backend_header,
        extra=settings.backend_extra,
        key=settings.backend_key,
        basic_auth=(settings.backend_user or "", settings.backend_password or "") if has_login else None,
        write_interval=0 if settings.is_open_assistant else GATHER_TIME,
    )


def _address_note(settings: Settings) -> str:
    """A sentence that names the servers. A backend's errors leave them out, since callers may see those."""
    schemes = ("http", "https", "ws", "wss")
    try:
        urls = [printable(parse_url(url, name="server", schemes=schemes)) for url in settings.backend_url]
    except ConfigError:
        return ""
    old_name = " (INFERENCE_SERVER_URL)" if settings.is_open_assistant else ""
    return f" The address is {', '.join(urls)}{old_name}." if urls else ""


@asynccontextmanager
async def open_backend(settings: Settings) -> AsyncIterator[tuple[Backend, Capabilities]]:
    """Open the backend, waiting up to `--startup-timeout` for a server that is down or loading."""
    options = backend_options(settings)
    if runs_locally(settings):
        if (settings.tokenizer or "").lower() == "none":
            raise ConfigError("The local backend needs a tokenizer: leave out --tokenizer none.")
        logger.info("Loading {}", options.model)
        created = await create_backend(settings.backend, options)
    else:
        created = await _retry_until_up(lambda: create_backend(settings.backend, options), settings)
    async with created as backend:
        yield backend, await _retry_until_up(backend.ready, settings)


async def load_template(settings: Settings, capabilities: Capabilities) -> ChatTemplate:
    def load() -> ChatTemplate:
        tokenizer = _load_tokenizer(settings, capabilities)
        return ChatTemplate(tokenizer, settings.chat_template, settings.response_template)

    template = await asyncio.to_thread(load)
    if capabilities.input != "messages" and template.is_fallback:
        logger.warning("There is no chat template, so chats use the oasst format. See --chat-template.")
    if capabilities.input != "messages":
        logger.info("{}", template.description)
    elif settings.response_template:
        logger.warning(
            "--response-template has no effect, as the server applies the template and reads replies."
        )
    return template


def _load_tokenizer(settings: Settings, capabilities: Capabilities) -> "PreTrainedTokenizerBase | None":
    chosen = settings.tokenizer
    if (chosen or "").lower() == "none" or (chosen is None and capabilities.input == "messages"):
        return None
    advice = "Name the tokenizer with --tokenizer, or pass --tokenizer none with a --chat-template."
    if (name := chosen or settings.model or capabilities.model_id) is None:
        raise ConfigError(f"The server does not say which model it runs. {advice}")
    revision = None if chosen else settings.revision
    try:
        return load_tokenizer(name, revision=revision, trust_remote_code=settings.trust_remote_code)
    except ConfigError as error:
        raise (error if chosen else ConfigError(f"{error} {advice}")) from None


async def _retry_until_up(attempt: Callable[[], Awaitable[T]], settings: Settings) -> T:
    """Repeat `attempt` while the server is down. Raises `ConfigError` once waiting cannot help."""
    timeout, where = settings.startup_timeout, _address_note(settings)
    delays, problem = jittered_delays(0.1, 2.0), None
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                try:
                    return await attempt()
                except BackendError as error:
                    if not error.retryable:
                        raise ConfigError(f"{error} Check --backend-url and --backend.{where}") from None
                    if str(error) != problem:
                        problem = str(error)
                        logger.warning("{} Waiting up to {:g} s for it.{}", problem, timeout, where)
                await asyncio.sleep(next(delays))
    raise ConfigError(
        f"{problem or 'The backend is silent.'} Gave up after {timeout:g} s: check --backend-url.{where}"
    )
