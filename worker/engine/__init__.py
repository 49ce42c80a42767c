"""A continuous-batching engine over transformers models. See docs/engine.md."""

from worker.errors import ConfigError

try:
    import accelerate  # noqa: F401
    import llguidance  # noqa: F401
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ConfigError.missing_extra("The local backend", "local") from error
