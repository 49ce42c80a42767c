"""Each thing that happens to a reply moves its counter."""

import pytest

from harness.tool_scripts import call, turns
from tests.support.replies import Script, answer, request, taken_over
from worker.errors import StreamBroken, ToolError
from worker.interface import StreamDetails
from worker.telemetry.metrics import REGISTRY


def counter(name, **labels):
    """A function that gives its growth since now."""

    def read():
        return REGISTRY.get_sample_value(f"chat_worker_{name}_total", labels) or 0

    before = read()
    return lambda: read() - before


async def test_a_takeover_counts_once_and_so_does_each_token():
    takeovers, tokens = counter("takeovers"), counter("generated_tokens")
    job = await taken_over(request(), Script(["a", "b", "c"]), after=3)
    assert (takeovers(), job.final.usage.completion_tokens) == (1, 4)
    # The first worker may have made one more, which was never stored.
    assert tokens() in (4, 5)


async def test_cached_tokens_count_beside_the_prompts():
    cached, prompt = counter("cached_tokens"), counter("prompt_tokens")
    ending = StreamDetails(
        generated_tokens=1, finish_reason="eos_token", prompt_tokens=800, cached_tokens=768
    )
    await answer(request(), Script(["a", ending]))
    assert (cached(), prompt()) == (768, 800)


async def test_a_retry_counts_under_its_error():
    retries = counter("backend_retries", code="stream_broken")
    await answer(request(), Script(["a", "b"], faults=[(1, StreamBroken("cut"))]))
    assert retries() == 1


async def test_a_reply_that_is_made_anew_counts_as_a_reset():
    resets = counter("resets")
    await taken_over(request(), Script(["a", "b"]), after=2, successor=Script(["x"], None))
    assert resets() == 1


@pytest.mark.parametrize("outcome", ["ok", "error"])
async def test_a_tool_call_counts_under_its_outcome(weather, outcome):
    async def behave(arguments):
        if outcome == "error":
            raise ToolError
        return "Sunny"

    weather.behaviour, calls = behave, counter("tool_calls", outcome=outcome)
    await answer(request(plugins=["weather"]), Script(turns(call(city="Oslo"), "Fine.")), toolbox=weather)
    assert calls() == 1
