import json
import os
import re
import subprocess
import sys

from harness.processes import ROOT

# What a program may have on sm_86 and sm_89, which is the least of any GPU that gets the kernels.
SHARED_MEMORY = 99 * 1024


def test_every_kernel_compiles_for_ampere_and_hopper_and_none_after_the_start():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.gpu.compile_kernels", "80", "90"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout)

    source = "".join(path.read_text() for path in (ROOT / "worker/engine/gpu").rglob("*.py"))
    launched = set(re.findall(r"^\s+(_\w+)\[\(", source, re.MULTILINE))
    assert len(launched) == 8
    assert {(name, target) for name, target, _ in report["built"]} == {
        (name, target) for name in launched for target in (80, 90)
    }
    assert max(shared for _, target, shared in report["built"] if target == 80) <= SHARED_MEMORY
    assert report["late"] == 0
