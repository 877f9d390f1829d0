"""Send a run to SLURM, or show what would be sent. Nothing here imports torch."""

import logging
import os
import pickle
import shlex
from dataclasses import replace
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.children import CANCEL_AT_EXIT, PREFIX, REAP, reaper_for
from rlvr.cluster.environment import environment_changes
from rlvr.cluster.requeue import SKIP_STEP_IDS
from rlvr.cluster.snapshot import own_code, take_snapshot
from rlvr.cluster.wrappers import SCRIPTS, image_of, in_container, venv_of, wrapped_python
from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.config.template import Template, shipped
from rlvr.data.config import needs_hub
from rlvr.errors import RunError, explained
from rlvr.launch.claim import claim
from rlvr.launch.estimate import Estimate, Presets
from rlvr.launch.head_job import HeadJob
from rlvr.models.fetch import ModelFiles
from rlvr.models.shape import UnknownShapeError
from rlvr.rewards.grader import Grader
from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from rlvr.runtime.plan import Models, Plan, load_data
from rlvr.runtime.run_paths import container_folders, directory_of
from rlvr.runtime.trained_models import find_model, hold_checkpoint

log = logging.getLogger(__name__)


def submit(config: Config, template: Template, lane: str | None = None) -> None:
    """Pin a run's code, data and model, and queue it. Jobs that share a `lane` run one after another."""
    head, replicas = _submissions(config, template, directory_of(config, template), lane)
    for submission in [head, *replicas.values()]:
        submission.check()  # before any download
    plan = Plan.make(config, template)
    with explained(plan.directory.path), claim(plan) as unfinished:
        if not unfinished:
            return
        plan = replace(plan, model=hold_checkpoint(plan.model, plan.directory.held))
        head, replicas = _submissions(
            config,
            template,
            plan.directory,
            lane,
            plan.model,
            plan.judge,
            *plan.critics.values(),
            *plan.reward_models.values(),
        )
        folder = _job_folder(plan.directory)
        folder.mkdir(0o700, parents=True)
        take_snapshot([*own_code(template.roots), *map(shipped, SCRIPTS.values())], folder / "code")
        with (folder / "plan.pickle").open("wb") as file:
            pickle.dump(replace(plan, replica_jobs=replicas), file)
        environment_changes(folder / "environment.json", image_of(config.compute), venv_of(config.compute))
        job = head.submit(HeadJob(folder, plan.directory.live))
        Status("queued", job=job).write(plan.directory.own)
    path, rlvr = shlex.quote(str(plan.directory.path)), rlvr_command()
    log.info(
        f"Submitted job {job.id}. Run directory: {plan.directory.path}\n"
        f"  {rlvr} status {path}\n  tail -F {shlex.quote(job.log)}\n  {rlvr} stop {path}"
    )


def rlvr_command() -> str:
    """Return what starts `rlvr` in the shell that started this launch."""
    if in_container():
        return f"{shlex.quote(str(shipped(SCRIPTS['container'])))} python -m rlvr"
    return "uv run rlvr" if "UV" in os.environ else "rlvr"


def check_fit(config: Config, template: Template, presets: Presets) -> None:
    """Refuse a launch that cannot fit, before any weights or data are downloaded."""
    try:
        directory = directory_of(config, template)
        known = directory.identity()
        if directory.final.exists() and config.train.steps in saved_steps(directory.checkpoints):
            return  # It has nothing left to train.
        grader = Functions.load(config, template).grader
        models = Models.find(config, grader, known)
        estimate = Estimate.make(config, directory, models, grader.tools.models)
    except RunError:
        return  # The launch itself will meet this, and explain it in its turn.
    except UnknownShapeError as error:
        log.info(f"Whether this run fits is not checked: a model's config.json has no {error}.")
        return
    estimate.check(presets)


def dry_run(config: Config, template: Template, presets: Presets, lane: str | None = None) -> None:
    """Print the jobs' scripts and what they need, and then refuse what a launch would for its memory.

    No weights or data are downloaded, and no run is made.
    """
    grader = Functions.load(config, template).grader
    trains = [stage.data.train for stage in config.by_stage]
    sources = filter(None, [config.data.train, *trains, config.data.eval, *config.eval.sources.values()])
    if any(map(needs_hub, sources)):
        log.info("Not checked: the data on the hub, which a real launch downloads.")
    else:
        load_data(config, template, grader)
    directory = directory_of(config, template)
    log.info(f"Run directory: {directory.path}")

    models = _models_at_hand(config, grader)
    if config.compute.scheduler == "slurm":
        files = [models.policy, models.judge, *models.critics.values()] if models else []
        _show(config, *_submissions(config, template, directory, lane, *files))
    estimate = None
    if models:
        try:
            estimate = Estimate.make(config, directory, models, grader.tools.models)
            log.info(estimate.describe())
        except UnknownShapeError as error:
            log.warning(f"No estimate: a model's config.json has no {error}.")
    log.info("This was a dry run: nothing was started.")
    if estimate:
        estimate.check(presets)


def _models_at_hand(config: Config, grader: Grader) -> Models | None:
    """Find the models' configs, or at least the policy's. A dry run goes on without a network."""
    try:
        policy = find_model(config, weights=False)
    except RunError as error:
        log.warning(f"No estimate, and a real launch would stop here: {error}")
        return None
    if not config.eval.url:
        log.info(f"Model: {policy.folder}")
    try:
        return Models.find(config, grader, {})
    except RunError as error:
        log.warning(f"No estimate for the judge or a critic, and a real launch would stop here: {error}")
        return Models(policy)


def _show(config: Config, head: Submission, replicas: dict[str, Submission]) -> None:
    """Print every job's script, and whether SLURM would take them."""
    log.info(f"The head job, which holds the driver, the ranks and colocated servers:\n\n{head.script()}")
    for name, replica in replicas.items():
        log.info(f"It queues {getattr(config, name).replicas} of this {name} job:\n\n{replica.script()}")
    if replicas:
        reaper = reaper_for(config.compute, config.user.slurm, head.logs, "HEAD").script(REAP)
        log.info(f"And this job, which cancels them if the head job cannot:\n\n{reaper}")
    if slurm.available():
        try:
            for submission in [head, *replicas.values()]:
                submission.check()
            log.info("SLURM would accept it.")
        except RunError as error:
            log.warning(f"A real launch from here would stop: {error}")


def _job_folder(directory: RunDirectory) -> Path:
    """Name the folder for the next job's code and plan."""
    jobs = directory.path / "jobs"
    return jobs / str(max((int(path.name) for path in jobs.glob("[0-9]*")), default=0) + 1)


def _submissions(
    config: Config, template: Template, directory: RunDirectory, lane: str | None, *models: ModelFiles | None
) -> tuple[Submission, dict[str, Submission]]:
    """Describe the head job, and the replicas' job for each section that has any."""
    code = _job_folder(directory) / "code"
    if "%" in str(directory.path):
        raise RunError(f"run.dir: SLURM reads the % in {directory.path} as a pattern. Choose another name.")
    # The snapshot comes first, and PYTHONSAFEPATH keeps the working folder from getting ahead of it.
    path = shlex.quote(str(code)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
    path += "".join(f":{shlex.quote(str(root))}" for root in template.roots)
    setup = [
        *config.compute.setup,
        f"export PYTHONSAFEPATH=1 PYTHONPATH={path}",
        "export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1",
    ]
    folders, user = container_folders(directory, template, *models), config.user.slurm
    python = wrapped_python("head", config.compute, code, folders)
    assert python

    name = lane or f"rlvr-{template.folder.name}"
    options = sbatch_options(config.compute, user, name, requeue=config.requeue.enabled)
    if lane:
        extra = options["additional_parameters"]
        extra["dependency"] = ",".join(filter(None, ["singleton", extra.get("dependency")]))
    options["setup"] = [CANCEL_AT_EXIT, SKIP_STEP_IDS, *setup]
    head = Submission(options, python, directory.logs / "slurm")
    replicas, python = {}, wrapped_python("vllm", config.compute, code, folders) or python
    for section in config.served(judge=Functions.load(config, template).grader.needs_served_judge):
        if section.replicas:
            name, compute = (
                section.vllm.section,
                section.replica.compute(config.compute, section.replica_vllm),
            )
            options = sbatch_options(compute, user, f"{PREFIX}HEAD") | {"setup": setup}
            logs = directory.logs / ("judge" if name == "judge" else "replicas")
            replicas[name] = Submission(options, python, logs, f"{name}.replica")
    return head, replicas
