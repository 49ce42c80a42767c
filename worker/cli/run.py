"""`chat-worker run`."""

import typer

from worker.cli.flags import with_settings
from worker.launch.process import run_async
from worker.settings import WORKER_GROUPS, Settings, groups


def register(app: typer.Typer) -> None:
    app.command()(run)


@with_settings(
    groups.Queue, *WORKER_GROUPS, groups.Gpus, groups.OpenAssistant, groups.Listening, old_names=True
)
def run(settings: Settings) -> None:
    """Run one worker. Without --coordinator it takes jobs from redis://localhost."""
    from worker.launch.service import serve

    run_async(serve(settings), settings)
