from benchmarks import gpu_check
from worker.engine.attention import portable


async def test_check_passes_on_the_cpu(capsys, monkeypatch):
    monkeypatch.setattr("worker._util.host.usable_cores", lambda: 1)
    assert await gpu_check.check("cpu", "tiny")
    assert "engine, 16 at a time" in capsys.readouterr().out


async def test_check_notices_wrong_attention(monkeypatch):
    monkeypatch.setattr("worker._util.host.usable_cores", lambda: 1)
    weigh = portable._weigh
    monkeypatch.setattr(portable, "_weigh", lambda layer, *rest: weigh(layer._replace(scale=1.0), *rest))
    assert not await gpu_check.check_parity("llama", "cpu")
