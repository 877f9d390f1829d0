"""Parts of a proof that go wrong in each way. Run as a program, this proves with those that it is given."""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_proof_parts.bench import SkippedError, require


def passes(bench):
    logging.getLogger("rlvr.training").warning("A fast path was dropped.")
    bench.record(answer=42, loss=float("nan"), sees_key="MY_API_KEY" in os.environ)


def fails(bench):
    bench.record(before=1)
    require(False, "It is wrong.")


def raises(bench):
    print(f"reading {Path.home()}/thesis/data.jsonl for {os.environ['USER']}")
    raise ValueError("no such value")


def crashes(bench):
    os.kill(os.getpid(), signal.SIGSEGV)


def skips(bench):
    raise SkippedError("It does not apply.")


def hangs(bench):
    """Leave a server behind too, outside the part's process group."""
    server = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(os.environ["PIDS_FILE"]).write_text(f"{os.getpid()} {server.pid}")
    time.sleep(600)


if __name__ == "__main__":
    from benchmarks.gpu_proof import Part, prove

    output, seconds, *names = sys.argv[1:]
    prove(
        [Part(name, f"tests.benchmarks.gpu_proof.parts:{name}", 1) for name in names],
        "small",
        Path(output),
        float(seconds),
    )
