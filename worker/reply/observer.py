"""What operators see of a reply: its log line, its metrics and its span."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from loguru import logger

from worker.protocol import ErrorResponse, Final
from worker.reply.journal import Journal
from worker.telemetry import metrics
from worker.telemetry.traces import Attributes, span


@contextmanager
def observe(journal: Journal, model: str) -> Iterator[Callable[[Final], None]]:
    """Covers this worker's part of the reply. Yields a function to call with the final event."""
    job, state = journal.job, journal.state
    request, began, inherited = job.request, monotonic(), state.tokens
    operation = "text_completion" if isinstance(request.input, str) else "chat"
    attributes: Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "chat-worker",
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": request.parameters.sampling_parameters.max_new_tokens,
        "gen_ai.request.temperature": request.parameters.sampling_parameters.temperature,
        "gen_ai.response.id": request.id,
        "chat_worker.inherited_tokens": inherited,
    }

    def record(final: Final) -> None:
        if isinstance(final, ErrorResponse):
            logger.warning("Failed with {}", final.code)
            logger.trace("{}", final.error)
            metrics.ERRORS.labels(final.code).inc()
            annotate({"error.type": final.code})
        else:
            logger.debug("Ended by {} after {} tokens", final.finish_reason, state.tokens)
            metrics.REPLIES.labels(final.finish_reason).inc()
            annotate({"gen_ai.response.finish_reasons": [final.finish_reason]})
        annotate(
            {"gen_ai.usage.input_tokens": state.prompt_tokens, "gen_ai.usage.output_tokens": state.tokens}
        )

    with logger.contextualize(reply_id=request.id), metrics.RUNNING.track_inprogress():
        try:
            with span(f"{operation} {model}", attributes, kind="consumer", parent=request.trace) as annotate:
                if job.history:
                    logger.info("Taken over after {} tokens", inherited)
                    metrics.TAKEOVERS.inc()
                else:
                    # In here, so that it starts no trace of its own for a caller that has none.
                    with span("wait in queue", parent=request.trace, began_ago=job.waited):
                        metrics.QUEUE_WAIT.observe(job.waited)
                yield record
        finally:
            _count_tokens(journal, began, made=max(state.tokens - inherited, 0))


def _count_tokens(journal: Journal, began: float, made: int) -> None:
    metrics.GENERATED_TOKENS.inc(made)
    if not journal.job.history:
        metrics.PROMPT_TOKENS.inc(journal.state.prompt_tokens or 0)
    if journal.first_token_at is not None:
        metrics.FIRST_TOKEN.observe(journal.first_token_at - began)
        if made > 1 and not journal.rounds:
            metrics.BETWEEN_TOKENS.observe((monotonic() - journal.first_token_at) / (made - 1))
