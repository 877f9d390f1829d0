"""Describe a run's SLURM jobs, alike for a launch and for a dry run. Nothing is queued here."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.child_records import children_name
from rlvr.cluster.children import CANCEL_ALL, one_cpu_job
from rlvr.cluster.resizing import resize_command
from rlvr.cluster.stacks import PRINT_STACKS
from rlvr.cluster.wrappers import wrapped_python
from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.launch.sizes import usable_sizes
from rlvr.models.fetch import ModelFiles
from rlvr.recovery import batch_script
from rlvr.runs.directory import RunDirectory
from rlvr.runtime.run_paths import container_folders


@dataclass(frozen=True)
class Jobs:
    """The job that a launch queues, and the jobs that this one queues in its turn."""

    head: Submission
    """It holds the driver, the trainer's ranks and the colocated servers."""
    replicas: dict[str, Submission]
    """The job of one replica, for each of `rollout`, `judge` and `models.teacher` that has any."""
    shrinker: Submission | None
    """With `compute.min_gpus`, the job that has a waiting head ask for fewer GPUs. The launch queues it."""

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

        def server_python(engine: str) -> str:
            return wrapped_python(engine, config.compute, code, folders) or head_python

        replicas = _replica_jobs(config, template, directory, setup, server_python)
        return cls(head, replicas, _shrinker_job(config, directory, setup, head_python))

    def check(self) -> None:
        """Raise a `RunError` unless SLURM would accept each of the jobs."""
        self.head.check()
        for replica in self.replicas.values():
            replica.check()
        if self.shrinker:
            self.shrinker.check()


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
        PRINT_STACKS,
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
    extra = options["additional_parameters"]

    if_requeued = ":  # The replicas stay, for the next attempt."
    if usable_sizes(config):
        if_requeued = " ".join(resize_command("$SLURM_JOB_ID", config.compute))  # It asks for all GPUs again.
        # Each step takes the nodes and CPUs that the job has got, and not those that it first asked for.
        options["srun_args"] = [arg for arg in options["srun_args"] if "--cpus-per-task" not in arg]
        setup = [*setup, "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK", "unset SLURM_NTASKS SLURM_NPROCS"]

    options["setup"] = [
        *batch_script.at_exit(CANCEL_ALL, if_requeued),
        batch_script.SKIP_STEP_IDS,
        *setup,
        *batch_script.before_srun(),
    ]
    folder = next_job_folder(directory)
    options["teardown"] = batch_script.after_srun(python, folder, requeues=config.requeue.enabled)

    if config.user.slurm.mail:
        extra.setdefault("mail_user", config.user.slurm.mail)
        extra.setdefault("mail_type", "END,FAIL")
    if lane:
        # With `singleton`, SLURM runs one job of this name at a time. A dependency of the user's stays.
        own_dependency = extra.get("dependency")
        extra["dependency"] = f"singleton,{own_dependency}" if own_dependency else "singleton"
    return Submission(options, python, directory.logs / "slurm")


def _shrinker_job(
    config: Config, directory: RunDirectory, setup: list[str], python: str
) -> Submission | None:
    """Describe the shrinker, if the run has any smaller size."""
    sizes = usable_sizes(config)
    if not sizes:
        return None

    def job_in(partition: str | None) -> Submission:
        wait = f"now+{config.compute.shrink_after_minutes * 60:.0f}"
        smallest = one_cpu_job(config.compute, minutes=5 + len(sizes), begin=wait)  # A minute for each size.
        smallest = smallest.model_copy(update={"partition": partition})
        options = sbatch_options(smallest, config.user.slurm, children_name("HEAD"), requeue=True)
        # It requeues itself, and must outlast the SIGTERM of that in order to set its next start.
        options |= {"setup": ["trap '' TERM", *setup], "use_srun": False}
        return Submission(options, python, directory.logs / "slurm")

    job = job_in(config.compute.partition)
    if slurm.available():
        try:
            job.check()
        except RunError:  # Many GPU partitions take no job without a GPU.
            job = job_in(None)
    return job


def _replica_jobs(
    config: Config,
    template: Template,
    directory: RunDirectory,
    setup: list[str],
    python: Callable[[str], str],
) -> dict[str, Submission]:
    """Describe the job of one replica, for each section that has replicas. `python` takes the engine."""
    serves_judge = Functions.load(config, template).grader.needs_served_judge
    jobs = {}
    for section in config.served(judge=serves_judge):
        if not section.replicas:
            continue

        name = section.server.section
        compute = section.replica.compute(config.compute, section.replica_server)
        # A replica is named after the head job, whose id is not known yet.
        options = sbatch_options(compute, config.user.slurm, children_name("HEAD")) | {"setup": setup}
        logs = directory.logs / ("replicas" if name == "rollout" else name.removeprefix("models."))
        jobs[name] = Submission(options, python(section.server.engine), logs, f"{name}.replica")
    return jobs
