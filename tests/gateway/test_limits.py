import pytest

from worker.gateway.limits import Demand, Estimate, Limit, Refusal, Standing, rate_limit_headers, tokens_of
from worker.protocol import ImagePart, Message, WorkRequest
from worker.queue.ledger import Balance, Slot

PER_MINUTE, PER_DAY = Limit("tokens_per_minute", False, 100), Limit("tokens_per_day", True, 1000)


def balance(minute=(), day=(), reserved=0):
    """Each window's slots are given as the seconds that they have left, and their tokens."""
    slots = [[Slot(seconds, 1, 0, tokens) for seconds, tokens in window] for window in (minute, day)]
    return Balance(0, reserved, dict(zip(("minute", "day"), slots, strict=True)))


def refusal(stands, tokens):
    demand = Demand(1, 1, Estimate(tokens, tokens, tokens))
    return Refusal([Standing(PER_MINUTE, stands), Standing(PER_DAY, stands)], demand)


@pytest.mark.parametrize(
    ("stands", "tokens", "retry_after", "is_retryable", "words"),
    [
        (balance([(4.2, 30), (20, 30), (55, 30)]), 40, "5", True, "Try again in 5s"),
        (balance([(4.2, 30), (20, 30), (55, 30)]), 41, "20", True, "of which 10 are left"),
        (balance(reserved=90), 40, "1", True, "when an open reply has ended"),
        (balance([(9, 90)], [(3725, 990)]), 40, "3725", False, "user's tokens_per_day is 1000"),
        (balance(), 101, "60", False, "alone needs 101"),
    ],
)
def test_a_refusal_says_when_the_request_will_fit(stands, tokens, retry_after, is_retryable, words):
    refused = refusal(stands, tokens)
    assert (refused.headers()["Retry-After"], refused.error().retryable) == (retry_after, is_retryable)
    assert words in str(refused.error())


def test_the_headers_are_of_the_limit_with_the_least_left():
    stands = balance([(9, 10)], [(360, 900), (3725, 60)], reserved=5)
    assert rate_limit_headers([Standing(PER_DAY, stands), Standing(PER_MINUTE, stands)]) == {
        "X-RateLimit-Limit-Tokens": "1000",
        "X-RateLimit-Remaining-Tokens": "35",
        "X-RateLimit-Reset-Tokens": "1h2m5s",
    }


@pytest.mark.parametrize(
    ("tokens", "need"),
    [
        ((40, 20, 10), 40),
        ((80, 40, 20), 50),
        ((160, 80, 40), 80),
        ((320, 160, 80), 100),
        ((480, 240, 120), 120),
    ],
)
def test_a_long_prompt_is_refused_for_good_only_if_it_is_unlikely_to_fit(tokens, need):
    assert PER_MINUTE.need(Demand(1, 1, Estimate(*tokens))) == need


def test_all_that_the_model_reads_is_reserved_for():
    def most(*parts, message=None, **parameters):
        chat = [Message(role="user", content="", **message or {}).with_parts(["Hi", *parts])]
        return tokens_of(WorkRequest(id="a", input=chat, parameters=parameters)).most

    plain, long = most(), "語" * 1000
    assert most(long) > plain + 3000
    assert most(message={"reasoning": long}) == plain + 3000
    assert most(message={"tool_calls": [{"id": "a", "name": "f", "arguments": {"a": long}}]}) > plain + 3000
    assert most(tools=[{"name": "f", "description": long}]) > plain + 3000
    assert most(grammar={"type": "json", "value": {"description": long}}) > plain + 3000
    assert most(long, plugins=["clock"], plugin_max_depth=2) > plain + 3 * 3000
    assert most(ImagePart.from_bytes(bytes(10**6), "image/png")) == plain + 4096
    assert most(count_only=True) == 0
