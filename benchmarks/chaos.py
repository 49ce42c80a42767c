"""Puts replies through faults of every kind. Exits non-zero if any is harmed, or a key is left over.

It uses real worker processes, Redis with a replica and Sentinel, and a deterministic TGI stand-in,
all on loopback.
"""

import argparse
import asyncio
import signal
import sys
import time

from harness.chaos.run import run_chaos
from harness.chaos.traffic import OUTCOMES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--replies", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if not 1 <= arguments.faults <= arguments.replies:
        parser.error("--faults must be at least 1, and at most --replies")

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # leave no process behind
    started = time.monotonic()
    report = asyncio.run(run_chaos(**vars(arguments)))
    print(f"{report.faults.total()} faults, seed {arguments.seed}, {time.monotonic() - started:.0f} s")
    for kind, count in report.faults.most_common():
        print(f"  {count:6}  {kind}")
    print(f"{report.outcomes.total()} replies, {report.taken_over} of them written by more than one worker")
    for outcome in OUTCOMES:
        print(f"  {report.outcomes[outcome]:6}  {outcome}")
    print(f"{report.refusals} submits were refused by a full Redis, and repeated")
    print(f"{len(report.keys_left)} keys left over", *report.keys_left[:10])
    print("PASSED" if report.passed else "FAILED")
    return not report.passed


if __name__ == "__main__":
    sys.exit(main())
