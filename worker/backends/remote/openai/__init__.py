"""Servers that speak OpenAI's API. `dialects` holds all that differs between them."""

from worker.backends.remote.openai.backend import OpenAiBackend

__all__ = ["OpenAiBackend"]
