"""The engine's own `--backend-option`s."""

from typing import Any, Literal

from pydantic import Field, Json

from worker.interface import BackendSettings


class EngineOptions(BackendSettings, frozen=True):
    """The choices that only the local engine has. docs/engine.md describes them."""

    native: Literal["auto", "off", "avx2", "avx512"] = "auto"
    prefix_cache: bool = True
    share_prefix_cache: bool = False
    """Whether a tenant's prompts may start from the pages of another's."""
    image_options: Json[dict[str, Any]] = Field(default_factory=dict)
    """Arguments for the model's processor, such as `do_image_splitting`."""
    prefill_tokens: int | None = Field(None, ge=1)
    """How many prompt tokens one step may compute. `None` leaves it to the runner."""
    gpu_kernels: bool = False
    """Whether to take the GPU path. It is off by default until it has been seen to work on a GPU."""
    speculation: bool = True
    grammar_seconds: float = Field(1, gt=0, le=3600)
    """The CPU time that compiling a grammar may take, and that each of its tokens may take."""
