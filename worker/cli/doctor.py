"""`chat-worker doctor`."""

import typer

from worker.cli.flags import with_settings
from worker.launch.process import run_async
from worker.settings import WORKER_GROUPS, Settings, groups


def register(app: typer.Typer) -> None:
    app.command()(doctor)


@with_settings(groups.Queue, *WORKER_GROUPS, groups.Gpus, groups.OpenAssistant, old_names=True)
def doctor(settings: Settings) -> None:
    """Check what `run` would use, and say how to fix what is wrong. It takes no job."""
    level = settings.log_level if "log_level" in settings.model_fields_set else "error"
    if not run_async(_report(settings), settings.model_copy(update={"log_level": level})):
        raise typer.Exit(1)


async def _report(settings: Settings) -> bool:
    from worker.launch.checkup import examine

    healthy = True
    async for finding in examine(settings):
        print(f"{finding.verdict:4}  {finding.part:11}  {finding.detail}", flush=True)
        healthy &= finding.verdict != "FAIL"
    return healthy
