"""Puts replies through faults of every kind. Exits non-zero if any is harmed, or a key is left over.

The run uses real worker and gateway processes, and Redis with a replica and Sentinel, all on loopback. One
model is a TGI stand-in. The other, an OpenAI stand-in, reasons and calls a plugin's tools, one of which
waits for approval. A hostile tenant sends oversized schemas, huge messages and floods
meanwhile.
"""

import argparse
import asyncio
import signal
import sys
import time
from pathlib import Path

from harness.chaos.judge import OUTCOMES
from harness.chaos.run import run_chaos


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--replies", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--release",
        type=lambda path: Path(path).resolve(),
        help="add a worker of the release that is installed there",
    )
    parser.add_argument(
        "--partitions", type=int, default=1, help="above 1, Redis is a cluster of three masters with replicas"
    )
    arguments = parser.parse_args()
    if not 1 <= arguments.faults <= arguments.replies:
        parser.error("--faults must be at least 1, and at most --replies")

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # leave no process behind
    started = time.monotonic()
    report = asyncio.run(run_chaos(**vars(arguments)))
    print(f"{report.faults.total()} faults, seed {arguments.seed}, {time.monotonic() - started:.0f} s")
    for kind, count in report.faults.most_common():
        print(f"  {count:6}  {kind}")
    print(f"{report.routes.total()} replies, with {report.resumed} resumed streams of /v1/replies")
    for (model, reader), count in sorted(report.routes.items()):
        print(f"  {count:6}  of the {model} model, read by {reader}")
    for model, count in report.taken_over.items():
        print(f"  {count:6}  of the {model} model, taken over by another worker")
    print(f"{report.decisions['approve']} calls were approved, and {report.decisions['deny']} denied")
    print("Outcomes")
    for outcome in OUTCOMES:
        print(f"  {report.outcomes[outcome]:6}  {outcome}")
    print(f"{report.refusals} submits were refused while Redis was full or away, and repeated")
    print("The hostile tenant's requests")
    for (attack, ending), count in sorted(report.attacks.items()):
        print(f"  {count:6}  {attack}: {ending}")
    print("Prompt and completion tokens through the gateway")
    for tenant, use in report.use.items():
        print(f"  {tenant}: {use.recorded} recorded, {use.in_finals} in finals, {use.reservations_left} left")
    print(f"{report.unplanned_deaths} workers died of anything but a fault")
    print(f"{report.largest_key_bytes} bytes in the largest key, once every job had ended")
    print(f"{len(report.keys_left)} keys left over", *report.keys_left[:10])
    print("PASSED" if report.passed else "FAILED")
    return not report.passed


if __name__ == "__main__":
    sys.exit(main())
