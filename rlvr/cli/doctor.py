"""`rlvr doctor`: check that this machine can launch a run, and say how to mend what cannot."""

import asyncio
import logging
import os
import random
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rlvr.cli.doctor_gpus import Checks, gpu_checks
from rlvr.cli.new import shipped_root, templates
from rlvr.cli.status import POLL_SECONDS, describe
from rlvr.cluster import slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import expand_path
from rlvr.cluster.node_checks import DoubtError, SlowerError
from rlvr.cluster.wrappers import (
    INSTALL_SGLANG,
    SGLANG_VERSION,
    check_sglang_venv,
    wrapped_python,
    wrapper_of,
)
from rlvr.config.schema import Config, validate
from rlvr.config.template import Template, shipped
from rlvr.errors import RunError
from rlvr.launch.main import start
from rlvr.rewards.grader import Grader
from rlvr.rewards.sandbox.sandbox import Sandbox
from rlvr.runs.config import RunConfig
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.runtime.run_paths import directory_of, runs_folder
from rlvr.tracking.config import LANGFUSE_KEYS, langfuse_is_on
from rlvr.tracking.reading import read_metrics
from rlvr.tracking.report.findings import LARGEST_GAP

log = logging.getLogger(__name__)

TRIAL_OVERRIDES = [
    "train.steps=3",
    "eval.limit=0",
    "checkpoint.every=0",
    "reward=rlvr.cli.doctor.coin_flip",
    "compute.time_limit_minutes=30",
]
TRAINING_PACKAGES = ["submitit", "torch", "transformers"]
SERVING_PACKAGES = [*TRAINING_PACKAGES, "vllm"]
SHOWN_ERROR_LINES = 3


def coin_flip(task: object, episode: object) -> float:
    """Give a random reward. Every group then has advantages, so the trial's weights really change."""
    return random.random()


def doctor(overrides: Sequence[str], job: bool) -> None:
    """Check the settings that `overrides` give the grpo template. With `job`, make a short run too."""
    folder = templates()["grpo"]
    template = Template(".".join(folder.relative_to(shipped_root()).parts), folder)
    config = validate(template.compose([*TRIAL_OVERRIDES, *overrides]))

    checks: Checks = {
        "SLURM": partial(_check_slurm, config),
        "scratch": partial(_check_scratch, config),
        "head wrapper": partial(_check_wrapper, "head", config),
        "SLURM in the head wrapper": partial(_check_slurm_in_wrapper, config),
        "trainer wrapper": partial(_check_wrapper, "trainer", config),
        "vllm wrapper": partial(_check_wrapper, "vllm", config),
        "sglang wrapper": partial(_check_sglang_wrapper, config),
        "sandbox": partial(_check_sandbox, template, config),
        "Langfuse": partial(_check_langfuse, config),
        "trackers": partial(_check_trackers, config),
    }
    failed = _run_checks(checks)

    # Nothing is queued once a check has failed.
    failed += _run_checks(gpu_checks(config, job=job and not failed))
    if job and not failed:
        failed += _run_checks({"trial run": partial(_check_trial_run, config, template)})
    if failed:
        raise RunError(f"Mend what is marked above: {', '.join(failed)}.")


def _run_checks(checks: Checks) -> list[str]:
    """Run and print each check, and return the names of those that failed. SLOW and WARN are no failures."""
    failed = []
    for name, check in checks.items():
        try:
            log.info(f"ok    {name}: {check()}")
        except SlowerError as error:
            log.warning(f"SLOW  {name}: {error}")
        except DoubtError as error:
            log.warning(f"WARN  {name}: {error}")
        except RunError as error:
            log.warning(f"FAIL  {name}: {error}")
            failed.append(name)
    return failed


def _check_slurm(config: Config) -> str:
    """Check that SLURM would take the preset's job."""
    if config.compute.scheduler == "local":
        return "found; check a preset with compute=CLUSTER/PRESET" if slurm.available() else "not needed"
    options = sbatch_options(config.compute, config.user.slurm, "rlvr-doctor")
    Submission(options, "python3", Path.cwd()).check()
    return "it would accept this preset's job"


def _check_scratch(config: Config) -> str:
    """Check that runs can be written."""
    folder = expand_path(config.compute.scratch) if config.compute.scratch else Path.cwd()
    if not os.access(folder, os.W_OK):
        raise RunError(f"cannot write to {folder}. Set compute.scratch to a folder of yours.")
    return f"{shutil.disk_usage(folder).free / 2**30:.0f} GiB free in {folder}, quotas aside"


def _check_wrapper(kind: str, config: Config) -> str:
    """Check that the wrapper of `head`, `trainer` or `vllm` gives a Python with the packages it needs."""
    compute = config.compute
    python = None
    if kind != "head" or compute.scheduler != "local":  # A local run starts without the head's wrapper.
        python = wrapped_python(kind, compute, shipped("run_in_venv.sh").parent, [])
    if python is None:
        return "none; runs start in this Python" if kind == "head" else "none; it uses the driver's Python"

    # Without a wrapper of their own, servers start in the head job's Python.
    head_serves = not compute.wrappers.vllm and config.rollout.engine != "sglang"
    serves = kind == "vllm" or (kind == "head" and head_serves)
    needs_vllm = kind == "vllm" or (serves and config.rollout.needs_servers)
    needed = SERVING_PACKAGES if needs_vllm else TRAINING_PACKAGES

    found = _installed_packages(python, compute.setup)
    missing = [name for name in needed if name not in found]
    if missing:
        raise RunError(
            f"its Python lacks {', '.join(missing)}. Run `uv sync --extra vllm`, or rebuild the image."
        )

    result = f"{wrapper_of(kind, compute)} has {', '.join(found)}"
    if serves and "vllm" not in found:
        result += "; without vLLM, rollouts are slow: `uv sync --extra vllm`"
    return result


def _check_sglang_wrapper(config: Config) -> str:
    """Check that SGLang's wrapper gives a Python with the right SGLang, in which our job can start."""
    compute = config.compute
    if not config.uses_sglang(judge=True):
        return "not needed"
    check_sglang_venv(compute)
    python = wrapped_python("sglang", compute, shipped("run_in_venv.sh").parent, [])
    assert python  # SGLang always has a wrapper.

    code = "import submitit, rlvr.engines.sglang_server, importlib.metadata as m; print(m.version('sglang'))"
    try:
        version = _run_python(python, code, compute.setup).splitlines()[-1]
    except RunError as error:
        raise RunError(f"a server could not start in it ({error}). {INSTALL_SGLANG}.") from error
    if version.partition("+")[0] != SGLANG_VERSION:
        raise RunError(f"its Python has SGLang {version}. Install sglang=={SGLANG_VERSION}.")
    return f"{compute.wrappers.sglang} has SGLang {version}"


def _check_slurm_in_wrapper(config: Config) -> str:
    """Check that the head job could call SLURM, as it does to queue replicas and to requeue itself."""
    compute = config.compute
    if compute.scheduler == "local" or not slurm.available():
        return "not needed" if compute.scheduler == "local" else "not tried, since there is no SLURM here"
    python = wrapped_python("head", compute, shipped("run_in_venv.sh").parent, [])
    assert python  # The head job always has a wrapper.

    code = "import os; os.execvp('squeue', ['squeue', '--noheader', '--name=rlvr-doctor'])"
    try:
        _run_python(python, code, compute.setup)
    except RunError as error:
        if "GLIBC_" in str(error):
            cure = (
                "The host's Linux is newer than the image's. Build it on a newer base: see docs/clusters.md."
            )
        else:
            cure = "Add the folders of SLURM and munge to compute.binds, or set SLURM_CONF in compute.setup."
        raise RunError(f"squeue fails there ({error}). {cure}") from error
    return "squeue answers"


def _installed_packages(python: str, setup: Sequence[str]) -> list[str]:
    """Return those of `SERVING_PACKAGES` that a Python has, after the shell commands in `setup`."""
    code = f"import importlib.util as u; print(*filter(u.find_spec, {SERVING_PACKAGES}))"
    # The setup and the wrapper may print lines of their own first.
    lines = _run_python(python, code, setup).splitlines()
    return lines[-1].split() if lines else []


def _run_python(python: str, code: str, setup: Sequence[str]) -> str:
    """Run some code with a wrapper's Python, after the shell commands in `setup`, and return its output."""
    script = "\n".join([*setup, f"{python} -c {shlex.quote(code)}"])
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=False)
    if result.returncode:
        last_errors = result.stderr.strip().splitlines()[-SHOWN_ERROR_LINES:]
        raise RunError(" ".join(last_errors) or "bash failed.")
    return result.stdout


def _check_sandbox(template: Template, config: Config) -> str:
    """Start a sandbox here. It is a fault to have none only if the reward needs one."""
    sandbox = Sandbox(config.sandbox, 1)
    try:
        asyncio.run(sandbox.start())
    except RunError as error:
        if Grader(config, template.package).needs_sandbox:
            raise
        return f"not needed. {error}"
    finally:
        sandbox.close()
    return sandbox.name


def _check_langfuse(config: Config) -> str:
    """Check Langfuse's keys, by asking the server which project they belong to."""
    missing = [key for key in LANGFUSE_KEYS if not os.environ.get(key)]
    if len(missing) == 1:
        raise RunError(f"only one of its keys is set. Set {missing[0]} too.")
    if not langfuse_is_on():
        return f"off; {' and '.join(missing)} turn it on" if missing else "off, by LANGFUSE_TRACING_ENABLED"

    from rlvr.tracking.langfuse.server import Server

    server = Server()
    with server.explained():
        return f"the project {server.project.name} at {server.url}"


def _check_trackers(config: Config) -> str:
    """Check that the trackers are installed."""
    config.tracking.check_installed()
    return ", ".join(config.tracking.trackers) or "none"


def _check_trial_run(config: Config, template: Template) -> str:
    """Train for a few steps, and check that the engine's log-probabilities stay those of the trainer."""
    if not config.run.dir:
        run = RunConfig(dir=str(runs_folder(config) / time.strftime("doctor-%Y%m%d-%H%M%S")))
        config = config.model_copy(update={"run": run})
    directory = directory_of(config, template)

    start(config, template)
    status = _wait_for(directory)
    if status.state != "finished":
        raise RunError(describe(directory, status))

    # The trial's weights are large and of no use. Its logs stay.
    shutil.rmtree(directory.checkpoints)
    shutil.rmtree(directory.final)

    gap = max(line["logprob_gap"] for line in read_metrics(directory))
    if gap > LARGEST_GAP:
        raise RunError(
            f"logprob_gap is {gap:.2g}: the engine's weights are not the trainer's. See {directory.logs}"
        )

    server = config.rollout.server
    used_servers = config.rollout.replicas or (directory.logs / server.engine).exists()
    engine = server.title if used_servers else "the embedded engine"
    return f"{config.train.steps} steps on {engine}, with a logprob_gap of at most {gap:.1e}"


def _wait_for(directory: RunDirectory) -> Status:
    """Print each change of a run's state until the run ends, and return its last status."""
    shown = None
    while True:
        status = Status.observe(directory)
        if not status.is_live:
            return status

        line = f"      {status.state}: {status.detail}"
        if line != shown:
            log.info(line)
            shown = line
        time.sleep(POLL_SECONDS)
