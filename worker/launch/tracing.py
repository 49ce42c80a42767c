"""Sends spans to an OpenTelemetry collector."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from worker.errors import ConfigError

_STANDARD_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_ROUTE = "/v1/traces"


@contextmanager
def export_traces(endpoint: str | None) -> Iterator[None]:
    """Does nothing unless an endpoint is given, here or in OpenTelemetry's own variables."""
    if not (endpoint or any(map(os.environ.get, _STANDARD_VARIABLES))):
        yield
        return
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
    url = endpoint and endpoint.rstrip("/").removesuffix(_ROUTE) + _ROUTE
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()
