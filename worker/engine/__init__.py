"""A continuous-batching engine over transformers models. See docs/engine.md."""

from importlib.util import find_spec

from worker.errors import ConfigError

# Looked for and not imported, as the native path never needs accelerate.
if not all(map(find_spec, ("accelerate", "llguidance", "torch"))):
    raise ConfigError.missing_extra("Give --backend-url to use a model server. The local backend", "local")
