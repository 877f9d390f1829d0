"""Run the fault campaign, as root on a machine that `.ci/run` has set up, and print its tally."""

import argparse
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.faults.campaign import AT_ONCE, IN_RECOVERY, OUTCOMES, campaign, one_round
from tests.faults.faults import FAULTS

KINDS = [*FAULTS, AT_ONCE, IN_RECOVERY]


def run_seed(folder, seed, options):
    """Run one seed's campaign. Return its results, and whether it kept every promise."""
    rng = random.Random(seed)
    strikes = [strike for _ in range(options.rounds) for strike in one_round(rng)]
    strikes = [strike for strike in strikes if strike.kind in (options.fault or KINDS)]
    results = []
    try:
        for result in campaign(folder / f"seed-{seed}", strikes, seed, options.real_vllm):
            results.append(result)
            print(
                f"seed-{seed}, {len(results)} of {len(strikes)}, {result.strike.kind} "
                f"{list(result.strike.faults)}: {result.outcome}, {result.seconds:.1f} s",
                flush=True,
            )
    except Exception:
        print(
            f"seed-{seed} has broken a promise after {len(results)} strikes.\n{traceback.format_exc()}",
            flush=True,
        )
        return results, False
    return results, True


def print_table(results):
    print(f"| fault | {' | '.join(OUTCOMES)} | median seconds | worst |\n{'|---' * 6}|")
    for kind in [*KINDS, "all"]:
        rows = [result for result in results if kind in (result.strike.kind, "all")]
        if rows:
            counts = [str(sum(row.outcome == outcome for row in rows) or "") for outcome in OUTCOMES]
            seconds = [row.seconds for row in rows]
            print(
                f"| {kind} | {' | '.join(counts)} | {statistics.median(seconds):.0f} | {max(seconds):.0f} |"
            )
    print(f"{sum(len(result.strike.faults) for result in results)} faults in {len(results)} strikes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="for each seed; a round has 27 faults")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="they run side by side")
    parser.add_argument("--fault", choices=KINDS, action="append", help="default: all")
    parser.add_argument("--real-vllm", action="store_true", help="in place of a stand-in that starts faster")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the clusters are taken down
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    folder = Path(tempfile.mkdtemp(prefix="faults-"))
    print(f"A run that breaks a promise stays in {folder}", flush=True)
    with ProcessPoolExecutor(len(options.seeds)) as pool:
        futures = [pool.submit(run_seed, folder, seed, options) for seed in options.seeds]
    by_seed = [future.result() for future in futures]

    print_table([result for results, _ in by_seed for result in results])
    if not all(kept for _, kept in by_seed):
        sys.exit("A promise was broken.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
