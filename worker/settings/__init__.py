"""Settings from flags, the environment, `.env` and a TOML file, which win in that order."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from worker.errors import ConfigError
from worker.settings import groups, open_assistant, sources
from worker.settings.gateway import FleetSettings, GatewaySettings, HttpSettings
from worker.settings.plugins import PluginSettings
from worker.settings.sources import PREFIX, Given


class WorkerSettings(
    groups.QueueSettings,
    groups.WorkSettings,
    groups.BackendSettings,
    groups.ModelSettings,
    groups.PromptingSettings,
    groups.EngineSettings,
    PluginSettings,
    groups.TelemetrySettings,
):
    """The groups that every command with a worker of its own takes."""


class Settings(
    WorkerSettings,
    groups.GpuSettings,
    groups.OpenAssistantSettings,
    groups.ChatSettings,
    HttpSettings,
    GatewaySettings,
    FleetSettings,
):
    """Every command's settings, so that all of them can share one file."""

    @property
    def is_open_assistant(self) -> bool:
        return open_assistant.is_websocket(self.coordinator)

    def redis_url(self) -> str:
        """The coordinator's URL, for commands that work only on Redis. Raises `ConfigError` for any other."""
        if self.is_open_assistant:
            raise ConfigError(
                "This command needs a Redis URL as --coordinator, not an Open-Assistant server."
            )
        return self.coordinator or "redis://localhost"

    def with_defaults(self, **defaults: object) -> Self:
        """A copy with a command's own defaults for those of these settings that the operator left out."""
        left_out = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in left_out})

    def as_environment(self) -> dict[str, str]:
        """The settings that were given, as environment variables for a child process."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return {
            PREFIX + name.upper(): value if isinstance(value, str) else json.dumps(value)
            for name, value in given.items()
        }


def load_settings(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    *,
    config: Path | None = None,
    old_names: bool = False,
) -> Settings:
    """Merge and check the settings from every source.

    `environment` includes `.env`. With `old_names`, Open-Assistant's variables fill the gaps. Raises
    `ConfigError`, which names the flag, variable or key at fault, and never its value.
    """
    names = Settings.model_fields.keys()
    variables = sources.normalized(environment)
    if config is None and (path := variables.get(f"{PREFIX}CONFIG")):
        config = Path(path)
    given = sources.from_toml(config, names) if config else {}
    given |= sources.from_variables(variables, names)
    for name, value in flags.items():
        if value not in (None, [], ""):
            given[name] = Given(value, sources.flag_of(name))
    if old_names:
        given = open_assistant.fill_in(given, variables)
    try:
        settings = Settings.model_validate({name: item.value for name, item in given.items()})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        message = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{given[str(problem['loc'][0])].source}: {message}.") from None
    open_assistant.check_mix_ups(settings.coordinator, settings.backend, settings.backend_url)
    return settings
