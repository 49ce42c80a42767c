"""The date and time."""

from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from worker.errors import ToolError
from worker.plugins.decorators import tool


@tool(idempotent=True, timeout=5)
def clock(timezone: str = "UTC") -> str:
    """The current date and time.

    Args:
        timezone: Such as UTC or Europe/Paris.
    """
    if (name := _zones().get(timezone.strip().lower().replace(" ", "_") or "utc")) is None:
        raise ToolError("There is no such time zone. Give one such as UTC or America/New_York.")
    now = datetime.now(ZoneInfo(name))
    return f"{now:%A} {now.isoformat(sep=' ', timespec='seconds')} ({name})"


@cache
def _zones() -> dict[str, str]:
    """The time zones by full name and by city, in lower case."""
    names = sorted(available_timezones())
    by_city = {name.rpartition("/")[2].lower(): name for name in names if not name.startswith("Etc/")}
    return by_city | {name.lower(): name for name in names}
