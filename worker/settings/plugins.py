"""The settings of tools and hooks."""

from pydantic import Field

from worker.settings.base import Group, Items


class Plugins(Group):
    """Tools"""

    tools: Items = Field([], repr=False)
    """A module, Python file or URL that gives tools and hooks. Repeatable."""
