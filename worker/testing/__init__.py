"""Test suites for code that extends the worker. They need pytest and pytest-asyncio."""

import pytest

pytest.register_assert_rewrite("worker.testing.backend_contract")
