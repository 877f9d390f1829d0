"""Send a run to SLURM, or show what would be sent. This runs on a login node, and never imports torch."""

import logging
import os
import pickle
import shlex
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from rlvr.cluster import lease, slurm
from rlvr.cluster.batch import Submission
from rlvr.cluster.child_records import SHRINKER, ChildRecord, ChildRecords, children_name
from rlvr.cluster.children import REAP, reaper_for, submit_reaper
from rlvr.cluster.environment import environment_changes
from rlvr.cluster.resizing import Shrinker
from rlvr.cluster.snapshot import own_code, take_snapshot
from rlvr.cluster.wrappers import SCRIPTS, check_sglang_venv, image_of, in_container, venv_of
from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.config.template import Template, shipped
from rlvr.data.config import needs_hub
from rlvr.errors import RunError, explained
from rlvr.launch.claim import claim
from rlvr.launch.estimate import Estimate, Presets
from rlvr.launch.head_job import HeadJob
from rlvr.launch.jobs import Jobs, next_job_folder
from rlvr.launch.layouts import check_deepspeed_installed, check_layout
from rlvr.launch.sizes import usable_sizes
from rlvr.loops.finding import find_loop
from rlvr.models.shape import UnknownShapeError
from rlvr.recovery.attempts import Attempts
from rlvr.rewards.grader import Grader
from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.status import Status
from rlvr.runtime.plan import Models, Plan, load_data
from rlvr.runtime.run_paths import directory_of
from rlvr.runtime.trained_models import find_model, hold_checkpoint
from rlvr.training.routing.families import check_replayable

log = logging.getLogger(__name__)


def submit(config: Config, template: Template, lane: str | None = None) -> None:
    """Pin a run's code, data and model, and queue it. Jobs that share a `lane` run one after another."""
    _check_loop(config, template)
    # Making the plan downloads the models, so first see that SLURM would accept the jobs at all.
    Jobs.describe(config, template, directory_of(config, template), lane).check()
    plan = Plan.make(config, template)

    with explained(plan.directory.path), claim(plan) as unfinished:
        if not unfinished:
            return

        plan = replace(plan, model=hold_checkpoint(plan.model, plan.directory.held))
        models = [plan.model, plan.judge, plan.teacher, *plan.critics.values(), *plan.reward_models.values()]
        jobs = Jobs.describe(config, template, plan.directory, lane, models)
        folder = next_job_folder(plan.directory)
        _write_job_folder(folder, replace(plan, replica_jobs=jobs.replicas, launch_folder=folder))

        job = jobs.head.submit(HeadJob(folder, plan.directory.live, config.requeue.enabled))
        Status("queued", job=job, children=children_name(job.id)).write(plan.directory.own)
        if jobs.shrinker:
            _submit_shrinker(jobs.shrinker, config, job, ChildRecords(folder))

    rlvr = rlvr_command()
    path = shlex.quote(str(plan.directory.path))
    log.info(
        f"Submitted job {job.id}. Run directory: {plan.directory.path}\n"
        f"  {rlvr} status {path}\n"
        f"  tail -F {shlex.quote(job.log)}\n"
        f"  {rlvr} stop {path}"
    )


def _check_loop(config: Config, template: Template) -> None:
    """Refuse a `loop.py` that cannot run, now and not after hours in the queue."""
    if not config.eval.only:
        find_loop(template, config)


def _submit_shrinker(
    shrinker: Submission, config: Config, head: slurm.SlurmJob, records: ChildRecords
) -> None:
    """Queue the shrinker, and the reaper that cancels it if the head job is cancelled in the queue."""
    function = Shrinker(head, usable_sizes(config), config.compute.shrink_after_minutes * 60)
    job = shrinker.named(children_name(head.id)).submit(function)
    records.add(job.id, ChildRecord(SHRINKER))
    submit_reaper(reaper_for(config.compute, config.user.slurm, shrinker.logs, head.id), records)


def _write_job_folder(folder: Path, plan: Plan) -> None:
    """Save what the head job starts from, so that later edits cannot reach it."""
    config = plan.config
    folder.mkdir(0o700, parents=True)  # The plan has the whole config, with any secrets in it.

    wrappers = [shipped(script) for script in SCRIPTS.values()]
    take_snapshot([*own_code(plan.template.roots), *wrappers], folder / "code")
    with (folder / "plan.pickle").open("wb") as file:
        pickle.dump(plan, file)
    environment_changes(folder / "environment.json", image_of(config.compute), venv_of(config.compute))
    Attempts().write(folder)  # A disk that has filled up by then has room only in files that exist.
    lease.renew(folder / lease.LEASE_FILE)


def rlvr_command() -> str:
    """Return the command that starts `rlvr` in the shell that started this launch."""
    if in_container():
        return f"{shlex.quote(str(shipped(SCRIPTS['container'])))} python -m rlvr"
    return "uv run rlvr" if "UV" in os.environ else "rlvr"


def check_fit(config: Config, template: Template, presets: Presets) -> None:
    """Refuse a launch that cannot fit, or whose layout cannot work, before any large download."""
    check_deepspeed_installed(config)
    try:
        directory = directory_of(config, template)
        identity = directory.identity()
        if directory.final.exists() and config.train.steps in saved_steps(directory.checkpoints):
            return  # It has nothing left to train.

        grader = Functions.load(config, template).grader
        models = Models.find(config, grader, identity)
    except RunError:
        return  # The launch itself will meet this, and explain it in its turn.

    check_layout(config, models)
    try:
        estimate = Estimate.make(config, directory, models, grader.tools.models)
    except RunError:
        return
    except UnknownShapeError as error:
        log.info(f"Whether this run fits is not checked: a model's config.json has no {error}.")
        return
    estimate.check(presets)


def dry_run(config: Config, template: Template, presets: Presets, lane: str | None = None) -> None:
    """Print the jobs' scripts and what they need, and raise a `RunError` if they would not fit in memory.

    No weights or data are downloaded, and no run is made.
    """
    _check_loop(config, template)
    grader = Functions.load(config, template).grader
    if _reads_from_hub(config):
        log.info("Not checked: the data on the hub, which a real launch downloads.")
    else:
        load_data(config, template, grader)

    directory = directory_of(config, template)
    log.info(f"Run directory: {directory.path}")

    models = _models_at_hand(config, grader)
    if models and config.replays_routers:
        check_replayable(models.policy)
    check_layout(config, models)
    try:
        check_deepspeed_installed(config)
        if config.uses_sglang(judge=grader.needs_served_judge):
            check_sglang_venv(config.compute)
    except RunError as error:
        log.warning(f"A real launch from here would stop: {error}")
    if config.compute.scheduler == "slurm":
        files = [models.policy, models.judge, models.teacher, *models.critics.values()] if models else []
        _show_jobs(config, Jobs.describe(config, template, directory, lane, files))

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


def _reads_from_hub(config: Config) -> bool:
    """Tell whether any of a run's data, in any stage or evaluation set, comes from the hub."""
    of_stages = [stage.data.train for stage in config.by_stage]
    sources = [config.data.train, *of_stages, config.data.eval, *config.eval.sources.values()]
    return any(needs_hub(source) for source in sources if source)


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
        log.warning(f"No estimate for the other models, and a real launch would stop here: {error}")
        return Models(policy)


def _show_jobs(config: Config, jobs: Jobs) -> None:
    """Print every job's script, and whether SLURM would accept them."""
    log.info(
        f"The head job, which holds the driver, the ranks and colocated servers:\n\n{jobs.head.script()}"
    )
    for name, replica in jobs.replicas.items():
        log.info(f"It queues {attrgetter(name)(config).replicas} of this {name} job:\n\n{replica.script()}")
    if jobs.shrinker:
        sizes = ", then ".join(str(size.ranks) for size in usable_sizes(config))
        log.info(f"If it has to wait, this job has it ask for {sizes} GPU(s):\n\n{jobs.shrinker.script()}")
    if jobs.replicas or jobs.shrinker:
        reaper = reaper_for(config.compute, config.user.slurm, jobs.head.logs, "HEAD").script(REAP)
        log.info(f"And this job, which cancels them if the head job cannot:\n\n{reaper}")

    if slurm.available():
        try:
            jobs.check()
            log.info("SLURM would accept it.")
        except RunError as error:
            log.warning(f"A real launch from here would stop: {error}")
