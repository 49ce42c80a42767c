import sys

import pytest

from tests.plugins.helpers import Host


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a plugin adds its folder to the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
async def host():
    async with Host() as host:
        yield host


@pytest.fixture
async def other():
    async with Host() as host:
        yield host
