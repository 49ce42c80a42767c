"""What operators see of a reply: its log line, its metrics and its span."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from loguru import logger

from worker.protocol import ErrorResponse, Final, PausedResponse, Usage
from worker.reply.journal import Journal
from worker.telemetry import metrics
from worker.telemetry.traces import Attributes, span


@contextmanager
def observe(journal: Journal, model: str) -> Iterator[Callable[[Final], None]]:
    """Logs, counts and traces this worker's part of a reply. Call what it yields with the final event."""
    job, state = journal.job, journal.state
    request, began, inherited = job.request, monotonic(), state.usage
    operation = "text_completion" if isinstance(request.input, str) else "chat"
    attributes: Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "chat-worker",
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": request.parameters.sampling_parameters.max_new_tokens,
        "gen_ai.request.temperature": request.parameters.sampling_parameters.temperature,
        "gen_ai.response.id": request.id,
        "chat_worker.inherited_tokens": inherited.completion_tokens,
    }

    def record(final: Final) -> None:
        if isinstance(final, ErrorResponse):
            logger.warning("Failed with {}", final.code)
            logger.trace("{}", final.error)
            metrics.ERRORS.labels(final.code).inc()
            annotate({"error.type": final.code})
        else:
            logger.debug("Ended by {} after {} tokens", final.finish_reason, state.tokens)
            if final.model_changed:
                logger.warning("Another worker began this reply with a different model")
            if final.prompt_changed:
                logger.warning("Another worker began this reply under a different prompt")
            metrics.REPLIES.labels(final.finish_reason).inc()
            annotate({"gen_ai.response.finish_reasons": [final.finish_reason]})
        usage = final.usage
        annotate(
            {
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
            }
        )

    with logger.contextualize(reply_id=request.id), metrics.RUNNING.track_inprogress():
        try:
            with span(f"{operation} {model}", attributes, kind="consumer", parent=request.trace) as annotate:
                if job.history and isinstance(job.history[-1], PausedResponse):
                    logger.debug("Resumed after a pause")
                elif job.history:
                    logger.info("Taken over after {} tokens", inherited.completion_tokens)
                    metrics.TAKEOVERS.inc()
                else:
                    # Inside the reply's span, or a job without a caller's trace would get two traces.
                    with span("wait in queue", parent=request.trace, began_ago=job.waited):
                        metrics.QUEUE_WAIT.observe(job.waited)
                yield record
        finally:
            _count_tokens(journal, began, inherited)


def _count_tokens(journal: Journal, began: float, inherited: Usage) -> None:
    """Count what this worker added to the reply's usage, and how fast it came."""
    usage = journal.state.usage
    made = max(usage.completion_tokens - inherited.completion_tokens, 0)
    metrics.GENERATED_TOKENS.inc(made)
    metrics.PROMPT_TOKENS.inc(max((usage.prompt_tokens or 0) - (inherited.prompt_tokens or 0), 0))
    metrics.CACHED_TOKENS.inc(max((usage.cached_tokens or 0) - (inherited.cached_tokens or 0), 0))
    if journal.first_token_at is not None:
        metrics.FIRST_TOKEN.observe(journal.first_token_at - began)
        if made > 1 and not journal.state.calls:
            metrics.BETWEEN_TOKENS.observe((monotonic() - journal.first_token_at) / (made - 1))
