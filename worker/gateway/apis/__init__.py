"""The HTTP APIs, a package for each. `worker.gateway.api` says what one consists of."""

from importlib import import_module

from worker.gateway.api import Api

APIS: list[Api] = [
    import_module(f"{__name__}.{name}.routes").API
    for name in ("openai", "responses", "anthropic", "tgi", "replies")
]
