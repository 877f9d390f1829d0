"""Run one part in a process of its own, so that its crash, hang or GPU memory cannot harm the others.

`run_part` is the parent's side. The child runs this module.
"""

import faulthandler
import gc
import json
import logging
import os
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_proof_parts.bench import SIZES, Bench, SkippedError
from benchmarks.gpu_proof_parts.privacy import ROOT, is_secret
from rlvr.cluster.devices import visible_gpu_variables
from rlvr.cluster.local import end_this_job, is_alive
from rlvr.errors import RunError, first_line
from rlvr.utils.files import read_json, write_text

LOG_LINES = 100
MOST_WARNINGS = 20
POLL_SECONDS = 0.2
STACK_SECONDS = 1
KILL_SECONDS = 3
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL's too
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "WANDB_MODE": "offline",
}


def run_part(
    name: str, function: str, form: str, folder: Path, limit: float, stopped: Callable[[], bool]
) -> dict[str, Any]:
    """Run `function` ("module:name") for at most `limit` seconds, and return its entry in the report."""
    log = folder / f"{name}.log"
    command = [sys.executable, "-m", __name__, name, function, form, str(folder), str(os.getpid())]
    start = time.monotonic()
    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env=_environment(folder, form),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the parent, which has a file to write first.
        )

    # Servers leave the process group, and cannot be found once their parent has died: so note them early.
    root = psutil.Process(child.pid)
    processes = {root}
    try:
        while child.poll() is None and not stopped() and time.monotonic() - start < limit:
            with suppress(psutil.Error):
                processes.update(root.children(recursive=True))
            time.sleep(POLL_SECONDS)
        code = child.poll()
        if code is None:
            with suppress(psutil.Error):
                processes.update(root.children(recursive=True))
            _ask_for_stacks(child)
    finally:
        _kill(child, processes)

    # A verdict counts even if the process then hangs on its way out.
    verdict = read_json(folder / f"{name}.verdict.json") or _silent_end(code, limit, stopped())
    entry: dict[str, Any] = dict(verdict)
    entry["seconds"] = round(time.monotonic() - start, 1)
    entry["limit_seconds"] = round(limit, 1)
    entry["figures"] = Bench(name, SIZES[form], folder).figures_of(name)
    if entry["status"] not in ("passed", "skipped"):
        entry["log"] = last_lines(log, LOG_LINES)
        for server_log in sorted(folder.glob(f"{name}/logs/vllm/*_log.out")):
            entry["vllm_log"] = last_lines(server_log, LOG_LINES)
    shutil.rmtree(folder / name, ignore_errors=True)  # A run's checkpoint is gigabytes.
    return entry


def last_lines(path: Path, count: int) -> list[str]:
    """Return the end of a log, without colours and blank lines."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", path.read_text(errors="replace"))
    return [line for line in text.splitlines() if line.strip()][-count:]


def _environment(folder: Path, form: str) -> dict[str, str]:
    """Return a part's variables: offline, on one GPU, and without the user's keys, trackers and preset."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not is_secret(name) and not name.startswith("LANGFUSE_")
    }
    own = {
        "XDG_CONFIG_HOME": str(folder / "config"),
        "PYTHONUNBUFFERED": "1",
        "COLUMNS": "400",  # A path that is wrapped over two lines could not be removed from the log.
    }
    if SIZES[form].device == "cuda":  # TRL would spread its step over all the GPUs that it sees.
        own |= visible_gpu_variables(range(1))
    return kept | OFFLINE | own


def _ask_for_stacks(child: subprocess.Popen[bytes]) -> None:
    """Have a part print the stack of each thread and end, and wait a moment for that."""
    child.send_signal(signal.SIGUSR1)
    with suppress(subprocess.TimeoutExpired):
        child.wait(STACK_SECONDS)


def _kill(child: subprocess.Popen[bytes], processes: set[psutil.Process]) -> None:
    """End a part's processes, and wait a moment for them to give the GPU's memory back."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    # A process that is stuck in the driver may never end, so the wait has a limit.
    deadline = time.monotonic() + KILL_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    child.poll()


def _silent_end(code: int | None, limit: float, stopped: bool) -> dict[str, str]:
    """Return the verdict on a part that gave none."""
    if stopped:
        return {"status": "stopped", "reason": "The proof was stopped."}
    if code is None:
        return {"status": "timed out", "reason": f"It took over {limit:.0f} s. --part gives it more time."}
    ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    return {"status": "crashed", "reason": f"Its process ended with {ending}."}


class _WarningRecorder(logging.Handler):
    """Adds the library's warnings to a part's figures. They name each fast path that was dropped."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(logging.WARNING)
        self._bench = bench
        self._warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        """Record one warning."""
        if len(self._warnings) < MOST_WARNINGS:
            self._warnings.append(record.getMessage())
            self._bench.record(warnings=self._warnings)


def _load(function: str) -> Callable[[Bench], None]:
    """Import a part. Without the garbage collector, importing torch and transformers is a second faster."""
    gc.disable()
    loaded = pkgutil.resolve_name(function)
    gc.freeze()
    gc.enable()
    return loaded


def _end_with(parent: int) -> None:
    """End this part and all that it started, should the parent be killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    end_this_job()


def _main(name: str, function: str, form: str, folder: str, parent: str) -> None:
    """Run a part in this process, and leave its verdict in the folder."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # The signal then ends the process, as it would have.
    threading.Thread(target=_end_with, args=[int(parent)], daemon=True).start()
    bench = Bench(name, SIZES[form], Path(folder))
    logging.getLogger("rlvr").addHandler(_WarningRecorder(bench))
    try:
        _load(function)(bench)
        verdict = {"status": "passed"}
    except SkippedError as reason:
        verdict = {"status": "skipped", "reason": str(reason)}
    except RunError as error:
        verdict = {"status": "failed", "reason": str(error)}
    except Exception as error:
        traceback.print_exc()
        verdict = {"status": "failed", "reason": first_line(error)}
    write_text(bench.folder / f"{name}.verdict.json", json.dumps(verdict), durable=False)
    os._exit(0)  # Taking torch apart in order costs seconds, and can hang after a CUDA error.


if __name__ == "__main__":
    _main(*sys.argv[1:])
