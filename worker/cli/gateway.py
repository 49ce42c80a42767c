"""`chat-worker gateway` and `chat-worker up`."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from worker.cli.flags import with_settings
from worker.launch.process import run_async
from worker.settings import WORKER_GROUPS, Settings, groups
from worker.settings.gateway import Fleet, Gateway
from worker.settings.sources import read_toml

if TYPE_CHECKING:
    from worker.gateway.options import GatewayOptions

DEFAULT_PORT = 8000


def register(app: typer.Typer) -> None:
    app.command()(gateway)
    app.command()(up)


@with_settings(groups.Queue, groups.Model, groups.Listening, Gateway, groups.Telemetry)
def gateway(settings: Settings) -> None:
    """Serve the HTTP API and the page. Requests that name no model get --model, or the only one served."""
    from worker.launch.up import serve_gateway

    run_async(serve_gateway(settings, _options(settings)), settings)


@with_settings(Fleet, groups.Listening, Gateway, groups.Queue, *WORKER_GROUPS)
def up(settings: Settings) -> None:
    """Run a queue, workers and a gateway on this machine. With --coordinator it uses that Redis."""
    from worker.launch.up import serve_all

    run_async(serve_all(settings, _options(settings)), settings)


def _options(settings: Settings) -> "GatewayOptions":
    from worker.gateway.keys import parse_keys
    from worker.gateway.options import GatewayOptions

    path = settings.keys_file
    return GatewayOptions(
        host=settings.host,
        port=DEFAULT_PORT if settings.port is None else settings.port,
        keys=() if path is None else parse_keys(read_toml(Path(path)), path),
        allow_anonymous=settings.allow_anonymous,
        cors_origins=settings.cors_origin,
        allowed_hosts=settings.allowed_host,
        model=settings.served_name or settings.model,
        queues=settings.queue,
        max_body=settings.max_body,
        max_context=settings.max_context,
        shutdown_timeout=settings.shutdown_timeout,
    )
