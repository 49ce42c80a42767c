import math

import pytest
import torch
import transformers

from harness.engine import sequence
from worker.engine.sampling.processors import _cutoff, process
from worker.engine.sampling.sampler import _add_noise, sample

VOCABULARY = 20_000
# In the order in which `generate` applies them.
THEIRS = {
    "logit_bias": lambda bias: transformers.SequenceBiasLogitsProcessor({(i,): bias[i] for i in bias}),
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "watermark": lambda _: transformers.WatermarkLogitsProcessor(VOCABULARY, "cpu"),
}
OPTIONS = [
    {},
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 0.5},
    {"temperature": 0.7},
    *({"top_k": count} for count in (1, 40, 10**6)),
    *({"top_p": mass} for mass in (0.01, 0.5, 0.9)),
    {"temperature": 3.0, "top_p": 0.9},
    *({"typical_p": mass} for mass in (0.2, 0.9)),
    {"repetition_penalty": 1.2, "temperature": 1.5, "top_k": 500, "top_p": 0.9, "typical_p": 0.8},
    *({"min_p": share} for share in (0.01, 1.0)),
    {"logit_bias": {5: 30.0, 9: -100.0}, "repetition_penalty": 2.0},
    {"watermark": True},
    {"watermark": True, "temperature": 2.0, "top_p": 0.6, "min_p": 0.05, "logit_bias": {0: 9.0}},
]


def random_logits(rows, vocabulary=VOCABULARY):
    return 3 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))


def drawn(logits, sequences):
    return [draw and draw[0] for draw in sample(logits, sequences)]


def test_each_row_of_a_mixed_batch_matches_transformers_processors():
    logits = random_logits(len(OPTIONS))
    histories = [[*row.topk(3).indices.tolist(), 5, 5, 6] for row in logits]
    sequences = [sequence(ids, seed=0, **options) for ids, options in zip(histories, OPTIONS, strict=True)]
    ours = process(logits, sequences)
    assert torch.equal(logits, random_logits(len(OPTIONS)))
    for row, options in enumerate(OPTIONS):
        theirs = logits[row : row + 1]
        for name in filter(options.__contains__, THEIRS):
            theirs = THEIRS[name](options[name])(torch.tensor([histories[row]]), theirs)
        torch.testing.assert_close(ours[row], theirs[0], msg=str(options))


def test_frequency_and_presence_count_the_reply_and_not_the_prompt():
    tokens = [0, 1, 2, 2, 2, 3]
    sequences = [
        sequence(tokens, prompt_length=2, frequency_penalty=0.5),
        sequence(tokens, prompt_length=2, presence_penalty=-2),
        sequence(tokens, prompt_length=3, frequency_penalty=1, presence_penalty=0.25),
        sequence(tokens, frequency_penalty=1, presence_penalty=1),
    ]
    assert process(torch.zeros(4, 5), sequences).tolist() == [
        [0, 0, -1.5, -0.5, 0],
        [0, 0, 2, 2, 0],
        [0, 0, -2.25, -1.25, 0],
        [0, 0, 0, 0, 0],
    ]


def test_filtered_draw_is_the_unfiltered_one_whenever_that_survives():
    """Noise is computed for the survivors alone when they are few. It has to be the same noise."""
    logits = random_logits(64, 2000)
    free = drawn(logits, [sequence([1], seed=n) for n in range(64)])
    filtered = drawn(logits, [sequence([1], seed=n, top_k=20) for n in range(64)])
    survivors = [row for row in range(64) if free[row] in logits[row].topk(20).indices]
    assert len(survivors) > 20
    assert [filtered[row] for row in survivors] == [free[row] for row in survivors]


def test_no_option_reads_a_value_back_from_the_device():
    """A meta tensor has no values, so whatever would make the host wait for a GPU raises here."""
    options = [*OPTIONS, {"frequency_penalty": 1, "presence_penalty": 1}]
    sequences = [sequence([1, 2], prompt_length=1, seed=0, **each) for each in options]
    scores = process(torch.empty(len(options), VOCABULARY, device="meta"), sequences)
    assert _add_noise(scores, sequences).shape == (len(options), VOCABULARY)


def test_cutoff_that_a_gpu_uses_keeps_the_same_nucleus():
    logits, sequences = random_logits(3), [sequence([1], seed=0, top_p=mass) for mass in (0.01, 0.5, 0.9)]
    cutoff = _cutoff(logits, logits.softmax(-1), torch.tensor([[0.01], [0.5], [0.9]]), shortlists=())
    assert torch.equal(logits >= cutoff, process(logits, sequences).isfinite())


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    probabilities, count = torch.tensor([0.5, 0.25, 0.125, 0.1, 0.02, 0.005, 0.0]), 4000
    sequences = [
        sequence([0], seed=n) if varying == "seed" else sequence([0] * (n + 1), seed=7) for n in range(count)
    ]
    seen = torch.tensor(drawn(probabilities.log().expand(count, -1), sequences)).bincount(minlength=7)
    assert ((seen - count * probabilities).abs() <= 4 * (count * probabilities).sqrt()).all()


def test_draw_does_not_depend_on_the_rest_of_the_batch():
    logits = random_logits(len(OPTIONS))
    sequences = [sequence([1, 2], seed=2**64 - 1 - n, **options) for n, options in enumerate(OPTIONS)]
    sequences[3] = sequence([1, 2])
    alone = [sample(row[None], [each])[0] for row, each in zip(logits, sequences, strict=True)]
    assert sample(logits, sequences) == alone


def test_logprob_is_that_of_the_model_before_any_option():
    logits = random_logits(1)
    (draw,) = sample(logits, [sequence([1], seed=1, temperature=0.3, top_k=1)])
    assert draw[:2] == (logits.argmax().item(), pytest.approx(logits.log_softmax(-1).max().item()))


@pytest.mark.parametrize(
    "options", [{}, {"seed": 1}, {"seed": 1, "top_p": 0.5, "top_k": 9, "typical_p": 0.5}]
)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_row_that_is_not_a_number_spoils_no_other(options, poison):
    logits = random_logits(2)
    logits[0, 9] = poison
    sequences = [sequence([1], **options) for _ in range(2)]
    assert drawn(logits, sequences) == [None, *drawn(logits[1:], sequences[1:])]
