"""Runs one pass of the model to its end, through as many attempts as its backend needs."""

import asyncio
from contextlib import aclosing, suppress
from time import monotonic

from loguru import logger

from worker._util.backoff import jittered_delays
from worker.errors import BackendError, BackendOverloaded, InvalidRequest, StreamBroken
from worker.plugins.base import Hooks
from worker.protocol import PromptTokensResponse, ResetResponse, TokenResponse
from worker.reply import hooks
from worker.reply.journal import Journal
from worker.reply.monitor import BackendMonitor
from worker.reply.recorder import PassPlan, PassRecorder, Recorded
from worker.reply.watchdog import Timeouts, Watchdog
from worker.telemetry import metrics

BUSY_PROBE_TIMEOUT = 1.0


class Generation:
    """The retry loop of one reply. Each attempt goes on from what the journal holds."""

    def __init__(self, journal: Journal, monitor: BackendMonitor, hooks: Hooks, timeouts: Timeouts) -> None:
        self.is_retrying = False
        """The last attempt failed, and the next has not begun."""
        self._journal = journal
        self._may_run_together = False
        self._monitor = monitor
        self._hooks = hooks
        self._timeouts = timeouts

    async def run(self, plan: PassPlan) -> None:
        """Returns once the pass has ended, or needs another prompt. Raises what it cannot retry away."""
        await self._journal.resend_settled_text()
        self._may_run_together = True
        open_pass, may_continue = self._journal.open_pass, True
        failing_since, progress = None, -1
        while True:
            recorder = PassRecorder(plan, open_pass, may_continue=may_continue)
            try:
                # In a task of its own, each token resumes fewer frames.
                return await asyncio.create_task(self._attempt(recorder))
            except InvalidRequest as error:
                if not recorder.is_continuation:
                    raise
                logger.info("The backend refused to continue ({}), so the reply is made again", error.code)
                may_continue = False
            except BackendError as error:
                # Only getting further than ever counts, or a reply that breaks after each reset never ends.
                if failing_since is None or len(open_pass) > progress:
                    failing_since, progress = monotonic(), len(open_pass)
                    delays = jittered_delays(self._timeouts.first_retry, 2.0)
                asked = error.retry_after if isinstance(error, BackendOverloaded) else None
                delay = max(next(delays), asked or 0)
                if not error.retryable or monotonic() + delay - failing_since > self._timeouts.retry:
                    raise
                await self._wait_to_retry(error, delay)

    async def _wait_to_retry(self, error: BackendError, delay: float) -> None:
        # A server's message may quote the chat.
        logger.warning("The backend failed with {}. Trying again in {:.2f} s.", error.code, delay)
        logger.trace("{}", error)
        metrics.RETRIES.labels(error.code).inc()
        self.is_retrying = True
        await asyncio.sleep(delay)
        # A server that failed may be back with another model. One that is only busy gets little time to say.
        if not isinstance(error, BackendOverloaded):
            with suppress(TimeoutError):
                async with asyncio.timeout(BUSY_PROBE_TIMEOUT if self._monitor.is_up else None):
                    await self._monitor.probe()
        self.is_retrying = False

    async def _attempt(self, recorder: PassRecorder) -> None:
        for event in recorder.start():
            await self._write(event)
        if recorder.ended:
            return
        watchdog = Watchdog(self._timeouts.first_token, self._timeouts.stall)
        async with watchdog.watching(), aclosing(self._monitor.stream(recorder.request)) as stream:
            async for response in stream:
                watchdog.waiting_since = None
                if not watchdog.has_begun and response.token is not None:
                    watchdog.has_begun = True
                    self._journal.first_token_at = self._journal.first_token_at or monotonic()
                for event in recorder.feed(response):
                    await self._write(event)
                if recorder.ended:
                    return
                watchdog.waiting_since = monotonic()
        raise StreamBroken("The backend ended its stream before the reply was finished.")

    async def _write(self, event: Recorded) -> None:
        journal = self._journal
        if self._hooks.on_text:
            await hooks.on_text(self._hooks, event, journal)
        if isinstance(event, TokenResponse):
            if self._may_run_together and event.text:
                self._may_run_together = False
                await journal.part_passes(event.text)
            if event.generated or event.text or event.finish_reason == "tool_calls":
                await journal.send(event)
            else:
                journal.note(event)  # The final event follows at once, and says the same.
        elif isinstance(event, ResetResponse):
            await journal.reset(event)
            self._may_run_together = True
            logger.warning("The backend wrote something else this time, so the reader is told to start over")
            metrics.RESETS.inc()
        elif not (isinstance(event, PromptTokensResponse) and journal.state.prompt_scores):
            await journal.send(event)
