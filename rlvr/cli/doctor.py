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
from rlvr.cli.new import templates
from rlvr.cli.status import POLL_SECONDS, describe
from rlvr.cluster import slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import expand_path
from rlvr.cluster.node_checks import SlowerError
from rlvr.cluster.wrappers import wrapped_python
from rlvr.config.schema import Config, validate
from rlvr.config.template import Template, shipped
from rlvr.errors import RunError
from rlvr.launch.main import start
from rlvr.rewards.grader import Grader
from rlvr.rewards.sandbox.sandbox import Sandbox
from rlvr.runs.config import RunConfig
from rlvr.runs.status import Status
from rlvr.runtime.run_paths import directory_of, runs_folder
from rlvr.tracking.config import LANGFUSE_KEYS, langfuse_is_on
from rlvr.tracking.reading import read_metrics
from rlvr.tracking.report.findings import LARGEST_GAP

log = logging.getLogger(__name__)

TRIAL = [
    "train.steps=3",
    "eval.limit=0",
    "checkpoint.every=0",
    "reward=rlvr.cli.doctor.coin_flip",
    "compute.time_limit_minutes=30",
]


def coin_flip(task: object, episode: object) -> float:
    """Give every group a spread, so that the trial's weights really change."""
    return random.random()


def doctor(overrides: Sequence[str], job: bool) -> None:
    """Check the settings that `overrides` give the grpo template; with `job`, by a short run too."""
    folder = templates()["grpo"]
    template = Template(".".join(folder.relative_to(Path(__file__).parents[2]).parts), folder)
    config = validate(template.compose([*TRIAL, *overrides]))
    checks: Checks = {"SLURM": partial(_slurm, config), "scratch": partial(_scratch, config)}
    for kind in ("head", "trainer", "vllm"):
        checks[f"{kind} wrapper"] = partial(_wrapper, kind, config)
    checks["sandbox"] = partial(_sandbox, template, config)
    checks["Langfuse"] = partial(_langfuse, config)
    checks["trackers"] = partial(_trackers, config)
    failed = _failures(checks)

    # Nothing is queued while a check has failed.
    failed += _failures(gpu_checks(config, job=job and not failed))
    if job and not failed:
        failed += _failures({"trial run": partial(_trial, config, template)})
    if failed:
        raise RunError(f"Mend what is marked above: {', '.join(failed)}.")


def _failures(checks: Checks) -> list[str]:
    """Run and print each check, and return the names of those that failed."""
    failed = []
    for name, check in checks.items():
        try:
            log.info(f"ok    {name}: {check()}")
        except SlowerError as error:
            log.warning(f"SLOW  {name}: {error}")
        except RunError as error:
            log.warning(f"FAIL  {name}: {error}")
            failed.append(name)
    return failed


def _slurm(config: Config) -> str:
    """Check that SLURM would take the preset's job."""
    if config.compute.scheduler == "local":
        return "found; check a preset with compute=CLUSTER/PRESET" if slurm.available() else "not needed"
    options = sbatch_options(config.compute, config.user.slurm, "rlvr-doctor")
    Submission(options, "python3", Path.cwd()).check()
    return "it would accept this preset's job"


def _scratch(config: Config) -> str:
    """Check that runs can be written."""
    folder = expand_path(config.compute.scratch) if config.compute.scratch else Path.cwd()
    if not os.access(folder, os.W_OK):
        raise RunError(f"cannot write to {folder}. Set compute.scratch to a folder of yours.")
    return f"{shutil.disk_usage(folder).free / 2**30:.0f} GiB free in {folder}, quotas aside"


def _wrapper(kind: str, config: Config) -> str:
    """Check that a kind of job gets a Python with the packages that it needs."""
    local_head = kind == "head" and config.compute.scheduler == "local"
    python = (
        None if local_head else wrapped_python(kind, config.compute, shipped("run_in_venv.sh").parent, [])
    )
    if python is None:
        return "none; it uses the driver's Python" if kind != "head" else "none; runs start in this Python"
    names = ["submitit", "torch", "transformers", "vllm"]
    code = f"import importlib.util as u; print(*filter(u.find_spec, {names}))"
    script = "\n".join([*config.compute.setup, f"{python} -c {shlex.quote(code)}"])
    found = (_output(["bash", "-c", script]).splitlines() or [""])[-1].split()
    serves = kind == "vllm" or (kind == "head" and not config.compute.wrappers.vllm)
    needed = names if kind == "vllm" or (serves and config.rollout.needs_vllm) else names[:-1]
    if missing := [name for name in needed if name not in found]:
        raise RunError(
            f"its Python lacks {', '.join(missing)}. Run `uv sync --extra vllm`, or rebuild the image."
        )
    slow = "; without vLLM, rollouts are slow: `uv sync --extra vllm`" * (serves and "vllm" not in found)
    return f"{getattr(config.compute.wrappers, kind)} has {', '.join(found)}{slow}"


def _sandbox(template: Template, config: Config) -> str:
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


def _langfuse(config: Config) -> str:
    """Ask Langfuse whose keys these are."""
    if len(missing := [key for key in LANGFUSE_KEYS if not os.environ.get(key)]) == 1:
        raise RunError(f"only one of its keys is set. Set {missing[0]} too.")
    if not langfuse_is_on():
        return f"off; {' and '.join(missing)} turn it on" if missing else "off, by LANGFUSE_TRACING_ENABLED"
    from rlvr.tracking.langfuse.server import Server

    with (server := Server()).explained():
        return f"the project {server.project.name} at {server.url}"


def _trackers(config: Config) -> str:
    """Check that the trackers are installed."""
    config.tracking.check_installed()
    return ", ".join(config.tracking.trackers) or "none"


def _output(command: list[str]) -> str:
    """Return what a command prints."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RunError(" ".join(result.stderr.strip().splitlines()[-3:]) or f"{command[0]} failed.")
    return result.stdout


def _trial(config: Config, template: Template) -> str:
    """Roll out, sleep, update and reload a few times, and compare the sampler with the trainer."""
    if not config.run.dir:
        place = RunConfig(dir=str(runs_folder(config) / time.strftime("doctor-%Y%m%d-%H%M%S")))
        config = config.model_copy(update={"run": place})
    directory, shown = directory_of(config, template), None
    start(config, template)
    while (status := Status.observe(directory)).is_live:
        if shown != (shown := (status.state, status.detail)):
            log.info(f"      {status.state}: {status.detail}")
        time.sleep(POLL_SECONDS)
    if status.state != "finished":
        raise RunError(describe(directory, status))
    for large in (directory.checkpoints, directory.final):
        shutil.rmtree(large)
    gap = max(line["logprob_gap"] for line in read_metrics(directory))
    if gap > LARGEST_GAP:
        raise RunError(
            f"logprob_gap is {gap:.2g}: the engine's weights are not the trainer's. See {directory.logs}"
        )
    engine = (
        "vLLM" if config.rollout.replicas or (directory.logs / "vllm").exists() else "the embedded engine"
    )
    return f"{config.train.steps} steps on {engine}, with a logprob_gap of at most {gap:.1e}"
