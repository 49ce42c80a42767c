"""Runs the speed benchmarks one after the other. Arguments go to the engine's, as --llama-server does."""

import subprocess
import sys

failed = False
for name, *arguments in (
    ("relay",),
    ("takeover",),
    ("gateway",),
    ("router",),
    ("speculation",),
    ("affinity",),
    ("engine", *sys.argv[1:]),
):
    print(f"\n## {name}", flush=True)
    failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode != 0
sys.exit(failed)
