"""Delays between retries."""

import random
from collections.abc import Iterator


def jittered_delays(first: float, longest: float) -> Iterator[float]:
    """Endless doubling delays, each cut at random by up to half so that a fleet does not retry in step."""
    delay = first
    while True:
        yield random.uniform(delay / 2, delay)
        delay = min(delay * 2, longest)
