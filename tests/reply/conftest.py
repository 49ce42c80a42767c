import pytest

from tests.support.replies import Weather


@pytest.fixture
def weather():
    return Weather()
