"""OpenTelemetry spans. They cost nothing, not even an import, in a process that has not loaded it."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from worker.errors import ChatWorkerError

Attributes = Mapping[str, str | int | float | list[str] | None]
Annotate = Callable[[Attributes], None]


def trace_headers() -> dict[str, str]:
    """The current span as W3C headers. Baggage is left out, since they go to other people's servers."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers


@contextmanager
def span(
    name: str,
    attributes: Attributes | None = None,
    *,
    kind: str = "internal",
    parent: Mapping[str, str] | None = None,
    began_ago: float = 0,
) -> Iterator[Annotate]:
    """Yields a function that adds attributes. `parent` is what `trace_headers` gave elsewhere."""
    if "opentelemetry.trace" not in sys.modules:
        yield lambda attributes: None
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with trace.get_tracer("chat-worker").start_as_current_span(
        name,
        context=TraceContextTextMapPropagator().extract(parent) if parent else None,
        kind=trace.SpanKind[kind.upper()],
        start_time=time.time_ns() - int(began_ago * 1e9),
        # An exception's message may quote a chat.
        record_exception=False,
        set_status_on_exception=False,
    ) as current:

        def annotate(attributes: Attributes) -> None:
            current.set_attributes({key: value for key, value in attributes.items() if value is not None})
            if attributes.get("error.type"):
                current.set_status(trace.StatusCode.ERROR)

        annotate(attributes or {})
        try:
            yield annotate
        except Exception as error:
            annotate(
                {"error.type": error.code if isinstance(error, ChatWorkerError) else type(error).__name__}
            )
            raise
