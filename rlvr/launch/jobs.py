"""Describe a run's SLURM jobs, alike for a launch and for a dry run. Nothing is queued here."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.children import CANCEL_AT_EXIT, PREFIX
from rlvr.cluster.requeue import SKIP_STEP_IDS
from rlvr.cluster.wrappers import wrapped_python
from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.models.fetch import ModelFiles
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.run_paths import container_folders


@dataclass(frozen=True)
class Jobs:
    """The job that a launch queues, and the jobs that this one queues in its turn."""

    head: Submission
    """It holds the driver, the trainer's ranks and the colocated servers."""
    replicas: dict[str, Submission]
    """The job of one replica, for each of `rollout`, `judge` and `models.teacher` that has any."""

    @classmethod
    def describe(
        cls,
        config: Config,
        template: Template,
        directory: RunDirectory,
        lane: str | None,
        models: Sequence[ModelFiles | None] = (),
    ) -> "Jobs":
        """Describe the jobs of a run's next launch.

        Args:
            config: The run's config.
            template: The run's template.
            directory: The run's directory, which gets the code's snapshot and the logs.
            lane: In a sweep, the head job's name. Jobs that share one run one after another.
            models: The models whose folders a container must be able to see.
        """
        code = next_job_folder(directory) / "code"
        if "%" in str(directory.path):
            raise RunError(
                f"run.dir: SLURM reads the % in {directory.path} as a pattern. Choose another name."
            )

        setup = _setup_commands(config, template, code)
        folders = container_folders(directory, template, *models)

        head_python = wrapped_python("head", config.compute, code, folders)
        assert head_python
        head = _head_job(config, template, directory, lane, setup, head_python)

        server_python = wrapped_python("vllm", config.compute, code, folders) or head_python
        replicas = _replica_jobs(config, template, directory, setup, server_python)
        return cls(head, replicas)

    def check(self) -> None:
        """Raise a `RunError` unless SLURM would accept each of the jobs."""
        self.head.check()
        for replica in self.replicas.values():
            replica.check()


def next_job_folder(directory: RunDirectory) -> Path:
    """Return the folder for the next launch's code and plan. They are numbered from 1."""
    jobs = directory.path / "jobs"
    last = max((int(path.name) for path in jobs.glob("[0-9]*")), default=0)
    return jobs / str(last + 1)


def _setup_commands(config: Config, template: Template, code: Path) -> list[str]:
    """Return the shell commands that start every job, given the folder of the code's snapshot."""
    # The snapshot comes first, and PYTHONSAFEPATH keeps the working folder from getting ahead of it.
    python_path = shlex.quote(str(code)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
    for root in template.roots:
        python_path += f":{shlex.quote(str(root))}"

    return [
        *config.compute.setup,
        f"export PYTHONSAFEPATH=1 PYTHONPATH={python_path}",
        # The launch has downloaded everything, since compute nodes may have no internet.
        "export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1",
    ]


def _head_job(
    config: Config,
    template: Template,
    directory: RunDirectory,
    lane: str | None,
    setup: list[str],
    python: str,
) -> Submission:
    """Describe the head job."""
    name = lane or f"rlvr-{template.folder.name}"
    options = sbatch_options(config.compute, config.user.slurm, name, requeue=config.requeue.enabled)
    options["setup"] = [CANCEL_AT_EXIT, SKIP_STEP_IDS, *setup]

    if lane:
        # With `singleton`, SLURM runs one job of this name at a time. A dependency of the user's stays.
        extra = options["additional_parameters"]
        own_dependency = extra.get("dependency")
        extra["dependency"] = f"singleton,{own_dependency}" if own_dependency else "singleton"
    return Submission(options, python, directory.logs / "slurm")


def _replica_jobs(
    config: Config, template: Template, directory: RunDirectory, setup: list[str], python: str
) -> dict[str, Submission]:
    """Describe the job of one replica, for each section that has replicas."""
    serves_judge = Functions.load(config, template).grader.needs_served_judge
    jobs = {}
    for section in config.served(judge=serves_judge):
        if not section.replicas:
            continue

        name = section.vllm.section
        compute = section.replica.compute(config.compute, section.replica_vllm)
        # A replica is named after the head job, whose id is not known yet.
        options = sbatch_options(compute, config.user.slurm, f"{PREFIX}HEAD") | {"setup": setup}
        logs = directory.logs / ("replicas" if name == "rollout" else name.removeprefix("models."))
        jobs[name] = Submission(options, python, logs, f"{name}.replica")
    return jobs
