"""`make gpu-check`."""

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import speed
from harness.gpu import DEVICE, Errors
from worker.engine.gpu.attender import KernelAttender


async def test_the_whole_check_runs_on_small_loads(monkeypatch, capsys):
    monkeypatch.setattr(speed, "LOADS", [speed.Load(1, 4, 2), speed.Load(2, 4, 1, samples=True)])
    monkeypatch.setattr(speed, "ROUNDS", 1)
    assert await gpu_check.check(DEVICE, "tiny", ["LlamaForCausalLM"])
    printed = capsys.readouterr().out
    for words in ("kernels, fused", "transformers, continuous", "Against portable", "GB/s", "gpu_kernels="):
        assert words in printed


@pytest.mark.gpu
async def test_the_check_notices_slightly_wrong_attention(monkeypatch):
    assert await gpu_check.check_results("cuda", ["LlamaForCausalLM"]) == (True, True)
    read = KernelAttender.read

    def wrong(attender, layer, query):
        return read(attender, layer._replace(scale=layer.scale * 1.1), query)

    monkeypatch.setattr(KernelAttender, "read", wrong)
    assert await gpu_check.check_results("cuda", ["LlamaForCausalLM"]) == (True, False)


@pytest.mark.parametrize(
    ("portable", "kernels", "is_faster", "advice", "passes"),
    [
        (0.01, 0.01, True, "gpu_kernels=on", True),
        (0.01, 0.01, False, "gpu_kernels=off", True),
        (0.01, 0.5, True, "gpu_kernels=off", False),
        (0.01, float("nan"), True, "gpu_kernels=off", False),
        (0.5, 0.01, True, "Do not serve", False),
    ],
)
async def test_the_advice_follows_the_results(
    portable, kernels, is_faster, advice, passes, monkeypatch, capsys
):
    async def compare_paths(*_):
        return Errors(0.01, portable, kernels, "kernels")

    async def compare_speed(*_):
        return is_faster

    monkeypatch.setattr(gpu_check, "compare_paths", compare_paths)
    monkeypatch.setattr(speed, "compare", compare_speed)
    assert await gpu_check.check("cpu", "tiny", ["LlamaForCausalLM"]) == passes
    assert advice in capsys.readouterr().out.splitlines()[-1]
