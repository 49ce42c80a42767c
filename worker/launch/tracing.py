"""Sends spans to an OpenTelemetry collector."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from worker.errors import ConfigError
from worker.net.endpoint import parse_url

_STANDARD_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@contextmanager
def export_traces(endpoint: str | None) -> Iterator[None]:
    """Export spans during the block, if an endpoint is given here or in OpenTelemetry's own variables."""
    if not (endpoint or any(map(os.environ.get, _STANDARD_VARIABLES))):
        yield
        return
    url = endpoint and _traces_url(endpoint)
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigError.missing_extra("Exporting traces", "otel") from None

    service = os.environ.get("OTEL_SERVICE_NAME", "chat-worker")
    provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _traces_url(endpoint: str) -> str:
    """The URL for spans, checked here because the exporter takes any text and fails only when it sends."""
    url = parse_url(endpoint, name="trace collector", schemes=("http", "https"))
    root = re.sub("/v1(/traces)?$", "", url.path.rstrip("/"))
    return str(url.with_path(f"{root}/v1/traces", keep_query=True))
