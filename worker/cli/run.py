"""`chat-worker run`: one worker, or one for each GPU."""

from worker.cli.flags import with_settings
from worker.launch.coordinator import with_model_config
from worker.launch.model import runs_locally
from worker.launch.process import run_async
from worker.launch.serve import serve
from worker.settings import Settings, WorkerSettings, groups
from worker.settings.gateway import HttpSettings


@with_settings(WorkerSettings, groups.GpuSettings, groups.OpenAssistantSettings, HttpSettings, old_names=True)
def run(settings: Settings) -> None:
    """Run one worker. Without --coordinator it takes jobs from redis://localhost."""
    if settings.per_gpu and runs_locally(with_model_config(settings)):
        from worker.launch.per_gpu import serve_per_gpu, visible_gpus

        if len(gpus := visible_gpus()) > 1:
            run_async(serve_per_gpu(settings, gpus), settings)
            return
    run_async(serve(settings), settings)
