"""The engine's own `--backend-option`s."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from worker.errors import ConfigError, describe_validation


class EngineOptions(BaseModel, frozen=True):
    native: Literal["auto", "off", "avx2", "avx512"] = "auto"
    prefix_cache: bool = True
    prefill_tokens: int | None = Field(None, ge=1)
    """How many prompt tokens one step may compute. `None` leaves it to the runner."""

    @classmethod
    def parse(cls, settings: Mapping[str, str]) -> Self:
        """Raises `ConfigError`."""
        if unknown := settings.keys() - cls.model_fields.keys():
            known = ", ".join(cls.model_fields)
            raise ConfigError(f"The local backend has no option {min(unknown)!r}. It has {known}.")
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError(f"--backend-option {describe_validation(error)}") from error
