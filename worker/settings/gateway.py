"""The settings of the gateway, and of `up`."""

from worker.settings.base import Count, Group


class Gateway(Group):
    """Gateway"""

    keys_file: str | None = None
    """A TOML file of API keys and their tenants."""


class Fleet(Group):
    """Work"""

    workers: Count = 1
    """How many workers to start."""
