import pytest_asyncio

from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend
from worker.testing.backend_contract import BackendContract


class TestParrot(BackendContract):
    @pytest_asyncio.fixture
    async def backend(self):
        async with await create_backend("parrot", BackendOptions()) as backend:
            yield backend
