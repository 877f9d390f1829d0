"""Take a run directory for a launch, if the launch may continue the run in it.

The same command starts a run and resumes it. So every launch, local or submitted, first checks here that
nothing else runs in the directory, and that its checkpoints are of the same experiment.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlvr.cluster import slurm
from rlvr.config.schema import validate
from rlvr.errors import DamagedCheckpointError, RunError
from rlvr.runs.changes import check_changes, without_secrets
from rlvr.runs.ownership import owned, take_over
from rlvr.runs.provenance import describe_code
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.runtime.run_paths import evaluation_hash

log = logging.getLogger(__name__)


@contextmanager
def claim(plan: Plan) -> Iterator[bool]:
    """Own the run directory for the length of the block, and record the launch in it.

    Yields:
        Whether there is anything left to do. If not, the launch is not recorded.

    Raises:
        RunError: The directory is in use, or its run cannot be resumed with this plan.
    """
    directory = plan.directory
    status = Status.observe(directory)

    # The lock does not show a job that waits in the queue.
    if status.is_live and status.job:
        raise RunError(
            f"run.dir: {directory.path} is in use by job {status.job.id}, which is {status.state}. "
            "Stop it with `rlvr stop`, or choose another run.dir."
        )

    # SLURM says that the last job is over, but on a lost node it may live on with the lock.
    if status.job and slurm.available():
        after_every_attempt = slurm.JobAttempt(status.job.id, restart=sys.maxsize)
        take_over(directory, after_every_attempt, plan.config.compute.disk_delay_seconds)

    with owned(directory):
        yield _check_and_record(plan, status)


def _check_and_record(plan: Plan, status: Status) -> bool:
    """Check that the launch may start or resume the run, and record it. Return False for a finished run."""
    directory = plan.directory
    config = without_secrets(plan.config.model_dump())
    config["run"]["dir"] = str(directory.path)
    identity = _identity(plan)
    code = describe_code(plan.template.folder)

    saved_steps = plan.checkpoints.steps()
    if saved_steps:
        step = saved_steps[-1]
        changes = _check_resume(plan, step, config, identity, code)

        is_last = plan.config.train.steps in (step, _ended_early_of(plan, step))
        # A run that was stopped after its last checkpoint may have yet to write final/.
        if is_last and status.state == "finished" and directory.final.exists():
            log.info(f"{directory.path} is finished. Raise train.steps, or choose another run.dir.")
            return False
        changed_lines = "".join(f"\n  changed: {change}" for change in changes)
        log.info(f"Resuming from step {step}.{changed_lines}")
    elif directory.final.exists():  # Starting over would replace a trained model.
        raise RunError(
            f"run.dir: {directory.path} has a final/ but no checkpoint to go on from. "
            "Choose another run.dir; model.name can be that final/."
        )

    launch = code | identity | {"model_folder": str(plan.model.folder)}
    directory.record_launch(identity, config, launch)
    return True


def _ended_early_of(plan: Plan, step: int) -> int | None:
    """Return the `train.steps` that a checkpoint's run had, if its loop ended it sooner."""
    try:
        return plan.checkpoints.read(step).ended_early_of
    except DamagedCheckpointError:
        if plan.config.requeue.enabled:
            return None  # The driver will set it aside.
        raise


def _identity(plan: Plan) -> dict[str, Any]:
    """Return the content of `run.json`. Later launches fetch the models at the hub commits in it."""
    identity: dict[str, Any] = {
        "model": plan.model.name,
        "revision": plan.model.revision,
        "data_hash": plan.data_hash(),
    }
    if plan.config.eval.only:
        identity["evaluation"] = evaluation_hash(plan.config, plan.template)
    if plan.judge:
        identity["judge"] = plan.judge.name
        identity["judge_revision"] = plan.judge.revision
    if plan.teacher:
        identity["teacher"] = plan.teacher.name
        identity["teacher_revision"] = plan.teacher.revision
    if plan.reward_models:
        identity["reward_models"] = {
            key: {model.name: model.revision} for key, model in plan.reward_models.items()
        }
    return identity


def _check_resume(
    plan: Plan, step: int, config: dict[str, Any], identity: dict[str, Any], code: dict[str, Any]
) -> list[str]:
    """Refuse a resume that would not continue the same experiment, and list what has changed.

    Args:
        plan: This launch's plan.
        step: The step of the newest checkpoint.
        config: This launch's config, as it will be stored.
        identity: This launch's `run.json`.
        code: This launch's code, from `describe_code`.
    """
    if step > plan.config.train.steps:
        raise RunError(f"This run is at step {step}, past train.steps. Raise it, or choose another run.dir.")

    # Validating fills in the defaults of keys that were added since, so that those are no changes.
    old = validate(plan.directory.stored_config()).model_dump()

    # `Plan.make` has checked that the model is the same, though it may be named by another path.
    old["model"]["name"] = config["model"]["name"]

    # The data's content is compared as if it were one more key. `config` itself must not get that key.
    old["data"]["hash"] = plan.directory.identity()["data_hash"]
    new = dict(config)
    new["data"] = config["data"] | {"hash": identity["data_hash"]}
    changes = check_changes(old, new, allowed=plan.config.run.allow_changes)

    # Changed code is reported but never refused, since a resume often follows a fix.
    last_launch = plan.directory.last_launch()
    for part in ("commit", "diff", "template", "packages"):
        if last_launch.get(part) != code[part]:
            changes.append(part)
    return changes
