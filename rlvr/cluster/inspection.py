"""Gather `NodeFacts` where a run's GPU code would run: in each of its wrappers, on each of its nodes."""

import json
import logging
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rlvr.cluster import node_facts, slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.node_facts import NodeFacts
from rlvr.cluster.wrappers import SCRIPTS, wrapped_python
from rlvr.errors import RunError

log = logging.getLogger(__name__)

JOB_MINUTES = 5
"""So short a job fits into the gaps of a busy queue."""
LOCAL_SECONDS = 180
"""The time that each Python gets to inspect this machine."""
POLL_SECONDS = 2

Inspected = list[tuple[list[str], NodeFacts]]
"""The facts of each Python on each node, with the kinds of job that use it, such as "trainer"."""


def inspect_here(compute: ComputeConfig, scripts: Path, wanted: Sequence[str]) -> Inspected:
    """Inspect this machine for the `wanted` kinds of job. `scripts` is the folder of the shipped wrappers."""
    inspected = []
    pythons = _pythons(compute, scripts, shlex.quote(sys.executable), wanted)
    for python, kinds in pythons.items():
        command = ["bash", "-c", _facts_command(python)]
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, timeout=LOCAL_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise RunError(
                f"looking at the GPUs took over {LOCAL_SECONDS} s. Try nvidia-smi: the driver may hang."
            ) from None
        inspected.append((kinds, _parse(result.stdout + result.stderr)))
    return inspected


def inspect_nodes(
    compute: ComputeConfig, user: SlurmUserConfig, scripts: Path, wanted: Sequence[str], folder: Path
) -> Inspected:
    """Inspect the nodes of a short job with the preset's resources. `folder` is new, on the shared disk."""
    # Private, since the job's script holds compute.setup, which may export a secret.
    folder.mkdir(0o700, parents=True)
    for name in SCRIPTS.values():
        shutil.copy(scripts / name, folder)
    head = wrapped_python("head", compute, folder, [])
    assert head  # The head job always has a wrapper.
    pythons = _pythons(compute, folder, head, wanted)
    script = _write_script(pythons, folder)

    name = f"rlvr-doctor-{secrets.token_hex(4)}"
    short = compute.model_copy(update={"time_limit_minutes": JOB_MINUTES})
    options = sbatch_options(short, user, name) | {"setup": compute.setup}
    Submission(options, head, folder).submit_command(shlex.join(["bash", str(script)]))
    _wait_for_job(name)

    inspected = []
    deadline = time.monotonic() + compute.disk_delay_seconds
    for node in range(compute.nodes):
        for kinds in pythons.values():
            path = folder / f"{kinds[0]}-{node}.answer"
            if not _appears(path, deadline):
                raise RunError(f"node {node} of the job left no answer. See the logs in {folder}")
            inspected.append((kinds, _parse(path.read_text())))
    shutil.rmtree(folder, ignore_errors=True)
    return inspected


def _write_script(pythons: dict[str, list[str]], folder: Path) -> Path:
    """Write the script that SLURM runs on each node. Each Python answers in `KIND-NODE.answer`."""
    lines = []
    for python, kinds in pythons.items():
        answer = f"{shlex.quote(str(folder))}/{kinds[0]}-$SLURM_NODEID"
        lines.append(f"{_facts_command(python)} >{answer}.part 2>&1")
        lines.append(f"mv {answer}.part {answer}.answer")  # So that it appears whole.
    script = folder / "inspect.sh"
    script.write_text("\n".join(lines) + "\n")
    return script


def _appears(path: Path, deadline: float) -> bool:
    """Wait for a file that another node wrote, and tell whether it came before the deadline."""
    while path not in path.parent.iterdir():  # NFS would remember a failed look-up by name.
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _pythons(
    compute: ComputeConfig, scripts: Path, driver: str, kinds: Sequence[str]
) -> dict[str, list[str]]:
    """Map each shell command for Python to the kinds of job that use it. The default is the driver's."""
    pythons: dict[str, list[str]] = {}
    for kind in kinds:
        python = wrapped_python(kind, compute, scripts, []) or driver
        pythons.setdefault(python, []).append(kind)
    return pythons


def _facts_command(python: str) -> str:
    """Return a shell command that prints the facts. It carries the code, which a container may not see."""
    source = Path(node_facts.__file__).read_text()
    return f"{python} -c {shlex.quote(source)}"


def _parse(output: str) -> NodeFacts:
    """Find the line of facts among whatever a wrapper and the libraries printed."""
    lines = output.strip().splitlines()
    for line in lines:
        if line.startswith('{"host":'):
            return NodeFacts(**json.loads(line))

    last_words = " ".join(lines[-3:]) or "no output"
    raise RunError(f"the wrapper's Python could not look at the node: {last_words}")


def _wait_for_job(name: str) -> None:
    """Wait until the job has left the queue, and say why it waits. Ctrl-C cancels it."""
    shown = None
    try:
        while True:
            jobs = list(slurm.queue(name).values())
            if not jobs:
                return
            state = str(jobs[0])
            if state != shown:
                log.info(f"      a short job looks at the nodes; {state}")
                shown = state
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        slurm.cancel_named(name)
        raise
