"""Recordings of real peers, which lie outside the repository."""

from pathlib import Path

import pytest

ABSENT = "the protocol recordings are not beside this checkout"
_ROOT = Path(__file__).parents[3] / "shared"


def recording(name, folder="protocols"):
    """The path of a recording. Skips the test when there is none."""
    if not (_ROOT / folder).is_dir():
        pytest.skip(ABSENT)
    return _ROOT / folder / name
