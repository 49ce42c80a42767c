"""A continuous-batching engine over transformers models. See docs/engine.md.

A request comes from `backends/local.py`, and meets the modules in this order:

- `thread` carries it from the event loop to the engine's thread.
- `engine` has the step: schedule, run, sample, record.
- `scheduler`, `pages` and `sequence` choose which tokens run and which pages they use, with no tensors.
  `speculation` adds drafts, and `images` turns an image into tokens and pixels.
- `runners/base` is the interface of the four paths:
  - Native: `runners/native/`. The kernel starts at step.cpp, and matmul.h and attention.h give the layouts.
  - GPU: `gpu/`, starting at `runner`.
  - Portable: `runners/paged`, with `attention/` and `rotary`.
  - Plain: `runners/plain`.
- `sampling/` applies the options and grammars, and draws a token.
- `detokenizer` turns the ids into text, back on the event loop.

`loading/` turns the settings into a model, its runner and its cache.
"""

from importlib.util import find_spec

from worker.errors import ConfigError

# Looked for and not imported, as the native path never needs accelerate.
if not all(map(find_spec, ("accelerate", "llguidance", "torch"))):
    raise ConfigError.missing_extra("Give --backend-url to use a model server. The local backend", "local")
