"""The attention kernels against the definition of attention, in float64."""

import math
import random

import pytest
import torch

from harness.engine import sequence
from harness.gpu import DEVICE
from worker.engine.attention.base import Layer
from worker.engine.batch import Batch
from worker.engine.gpu.attender import MAX_DECODE_TOKENS, KernelAttender
from worker.engine.gpu.kernels.attention import Rows
from worker.engine.sequence import Chunk

PAGE = 16
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Chat:
    """A sequence's random queries, keys and values, of which those before `start` are cached."""

    def __init__(self, start, end, shape, dtype):
        heads, kv_heads, size = shape
        self.chunk = Chunk(sequence([0] * end), start, end)
        self.query = torch.randn(end - start, heads, size, device=DEVICE).mul(2).to(dtype)
        self.stored = torch.randn(end, 2, kv_heads, size, device=DEVICE).to(dtype)

    def expected(self, layer):
        _, start, end = self.chunk
        group = self.query.shape[1] // self.stored.shape[2]
        keys, values = self.stored.double().repeat_interleave(group, 2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", self.query.double(), keys) * layer.scale
        if layer.softcap:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        seen, own = torch.arange(end, device=DEVICE), torch.arange(start, end, device=DEVICE)[:, None]
        hidden = (seen > own) | (seen <= own - (layer.window or end))
        hidden |= seen // (layer.block or end) != own // (layer.block or end)
        scores = scores.masked_fill(hidden, -math.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks.double()[:, None, None].expand(-1, end - start, 1)], -1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :end], values)


def attend(layer, chats):
    """Each chat's result from one step, over shuffled pages in which whatever is unwritten is NaN."""
    counts = [math.ceil(chat.chunk.end / PAGE) for chat in chats]
    free = random.sample(range(sum(counts)), sum(counts))
    cache = chats[0].stored.new_full((len(free) * PAGE, *chats[0].stored.shape[1:]), math.nan)
    for chat, count in zip(chats, counts, strict=True):
        owner, start, _ = chat.chunk
        owner.pages = [free.pop() for _ in range(count)]
        cache[[owner.pages[at // PAGE] * PAGE + at % PAGE for at in range(start)]] = chat.stored[:start]

    batch = Batch(chat.chunk for chat in chats)
    ordered = sorted(chats, key=lambda chat: batch.chunks.index(chat.chunk))
    arrays = (batch.tokens, batch.positions, batch.positions, batch.page_tables, batch.pages)
    rows = Rows(*(torch.tensor(array, device=DEVICE) for array in arrays))
    lengths = [chunk.length for chunk in batch.chunks]
    attender = KernelAttender([cache], PAGE, rows, [each for each in lengths if each > MAX_DECODE_TOKENS])
    new = torch.cat([chat.stored[chat.chunk.start :] for chat in ordered])
    output = attender.attend(layer, torch.cat([chat.query for chat in ordered]), *new.unbind(1))
    results = dict(zip(ordered, output.split(lengths), strict=True))
    return [results[chat] for chat in chats]


def assert_right(spans, shape, dtype, sinks=False, **features):
    torch.manual_seed(0)
    random.seed(0)
    scores = torch.randn(shape[0], device=DEVICE).add(3).to(dtype) if sinks else None
    layer = Layer(0, shape[2] ** -0.5, sinks=scores, **features)
    chats = [Chat(start, end, shape, dtype) for start, end in spans]
    for chat, result in zip(chats, attend(layer, chats), strict=True):
        expected = chat.expected(layer)
        errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < TOLERANCES[dtype] * 2, chat.chunk[1:]


FEATURES = pytest.mark.parametrize(
    "features",
    [{}, {"window": 50}, {"block": 70}, {"softcap": 2.0}, {"sinks": True, "window": 200}],
    ids=lambda features: "+".join(features) or "plain",
)
# A first token, tokens that decode over one span and over several, a draft, and chunks of prompts.
STEP = [(0, 1), (16, 17), (300, 301), (126, 129), (0, 17), (100, 190)]


@FEATURES
def test_a_mixed_step_attends_as_defined(features):
    assert_right(STEP, (6, 2, 12), torch.float32, **features)


@pytest.mark.parametrize("shape", [(2, 2, 64), (20, 1, 32)], ids=["ungrouped", "one-key-head"])
def test_other_heads_attend_as_defined_in_float16(shape):
    assert_right([(140, 141), (30, 50)], shape, torch.float16)


def test_a_context_longer_than_the_shortest_spans_cover():
    assert_right([(4200, 4201)], (2, 1, 16), torch.float32)


@pytest.mark.gpu
@FEATURES
@pytest.mark.parametrize(
    "shape", [(32, 8, 128), (64, 8, 64), (28, 4, 128), (8, 4, 256), (8, 1, 512), (4, 4, 96)]
)
def test_real_shapes_attend_as_defined_in_bfloat16(shape, features):
    assert_right([*STEP, (20_000, 20_001), (3000, 3700)], shape, torch.bfloat16, **features)


def test_a_result_does_not_depend_on_who_shares_the_step():
    torch.manual_seed(0)
    shape, company = ((32, 8, 128), 100) if DEVICE == "cuda" else ((4, 1, 16), 2)
    chats = [Chat(start, end, shape, torch.float16) for start, end in [(600, 601), (70, 100)]]
    others = [Chat(length, length + 1, shape, torch.float16) for length in range(company)]
    layer = Layer(0, 0.1)
    for chat, result in zip(chats, attend(layer, chats + others), strict=False):
        assert torch.equal(result, attend(layer, [chat])[0])
