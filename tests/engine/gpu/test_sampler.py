"""The device's sampler draws what the portable sampler draws."""

import math
from types import SimpleNamespace

import pytest
import torch

from harness.engine import sequence
from harness.gpu import DEVICE
from worker.engine.gpu import sampler as module
from worker.engine.gpu.kernels import sampling as kernels
from worker.engine.gpu.sampler import DeviceSampler
from worker.engine.sampling.processors import process
from worker.engine.sampling.sampler import sample

VOCABULARY = 128_256 if DEVICE == "cuda" else 9000
STEPS = 40 if DEVICE == "cuda" else 2
PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.6, "presence_penalty": -0.4}
OPTIONS = [
    {},
    {"top_n_tokens": 3, "logit_bias": {5: 9.0, 7: -100.0}},
    PENALTIES,
    {"seed": 0},
    {"seed": 2**64 - 1, "temperature": 1.5, "top_k": 40},
    {"seed": 2, "temperature": 0.7, "top_p": 0.6},
    {"seed": 3, "min_p": 0.05, "top_k": 10**9},
    {"seed": 4, "top_k": 300, "top_p": 0.9, "min_p": 0.01, **PENALTIES},
    {"seed": 5, "typical_p": 0.5, "watermark": True},
]


def make_sampler(slots=16):
    return DeviceSampler(slots, VOCABULARY, torch.device(DEVICE))


def make_sequences(options=OPTIONS):
    return [sequence([1, 2, VOCABULARY + 5, 2, 3, 3, 4], prompt_length=4, **each) for each in options]


def random_logits(rows):
    """In bfloat16, so that many tie. The first ids are likely, so that penalties on them matter."""
    logits = torch.randn(rows, VOCABULARY, device=DEVICE) * 2
    logits[:, :8] = logits[:, :8] / 4 + 10
    return logits.bfloat16().to(torch.bfloat16 if DEVICE == "cuda" else torch.float32)


def assert_same_draws(sampler, sequences, logits):
    draws = sampler.sample(logits, sequences)
    assert draws == sample(logits, sequences)
    for each, draw in zip(sequences, draws, strict=True):
        each.tokens.append(draw.token_id)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_every_option_gives_the_portable_samplers_tokens():
    sampler, sequences = make_sampler(), make_sequences()
    for _ in range(STEPS):
        assert_same_draws(sampler, sequences, random_logits(len(sequences)))


def test_the_scores_are_the_portable_processors(monkeypatch):
    seen, draw = [], kernels.draw
    monkeypatch.setattr(kernels, "draw", lambda scores, *rest: seen.append(scores) or draw(scores, *rest))
    sequences, logits = make_sequences(), random_logits(len(OPTIONS))
    make_sampler().sample(logits, sequences)
    torch.testing.assert_close(seen[0], process(logits.float(), sequences))


def test_the_noise_alone_picks_the_same_token_from_a_flat_row():
    sequences = make_sequences([{"seed": 7**power} for power in range(1, 5)])
    sampler = make_sampler()
    for _ in range(STEPS):
        assert_same_draws(sampler, sequences, torch.zeros(len(sequences), VOCABULARY, device=DEVICE))


def test_penalties_count_each_drawn_token_even_across_a_lost_slot():
    sampler, sequences = make_sampler(slots=2), make_sequences([{"frequency_penalty": 0.6}] * 3)
    for step in range(12):
        # The third sequence takes a slot from one of the others, as after a preemption.
        running = sequences[1:] if step == 6 else sequences[:2]
        assert_same_draws(sampler, running, random_logits(2))


def test_a_grammar_rules_tokens_out():
    (constrained,) = make_sequences([{"grammar": {"type": "regex", "value": "a"}, "repetition_penalty": 2}])
    constrained.constraint = SimpleNamespace(allowed=(1 << 100).to_bytes(VOCABULARY // 8, "little"))
    assert make_sampler().sample(random_logits(1), [constrained])[0].token_id == 100


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_numbers_fails_alone(bad):
    logits = random_logits(3)
    logits[0], logits[1, 9] = bad, bad
    draws = make_sampler().sample(logits, make_sequences([{"seed": 1, "top_k": 5, "top_p": 0.5}] * 3))
    assert [draw is None for draw in draws] == [True, True, False]


def test_a_failed_call_can_be_repeated(monkeypatch):
    sampler, sequences = make_sampler(), make_sequences([{"seed": 1, "temperature": 50}])
    with monkeypatch.context() as patch:
        patch.setattr(module, "describe", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            sampler.sample(random_logits(1), sequences)
    assert_same_draws(sampler, sequences, random_logits(1))


def test_a_steady_step_uploads_nothing_and_hashes_nothing(monkeypatch):
    sampler, sequences = make_sampler(), make_sequences([OPTIONS[1], OPTIONS[7]])
    logits = random_logits(2)
    assert_same_draws(sampler, sequences, logits)
    expected = sample(logits, sequences)
    monkeypatch.delattr(torch, "from_numpy")
    monkeypatch.delattr("hashlib.blake2b")
    assert sampler.sample(logits, sequences) == expected
