"""text-generation-webui of April 2023, through the queue of Gradio 3."""

from worker.backends.remote.gradio.backend import GradioBackend

__all__ = ["GradioBackend"]
