"""Take a run directory for a launch, if the launch may continue the run in it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlvr.cluster import slurm
from rlvr.config.schema import validate
from rlvr.errors import RunError
from rlvr.runs.changes import check_changes, without_secrets
from rlvr.runs.ownership import owned, take_over
from rlvr.runs.provenance import describe_code
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.runtime.run_paths import evaluation_hash

log = logging.getLogger(__name__)


@contextmanager
def claim(plan: Plan) -> Iterator[bool]:
    """Lock the run directory, and check that this launch may continue its run.

    Yield whether there is anything left to do; if there is, the launch has been recorded.
    """
    if (status := Status.observe(plan.directory)).is_live and status.job:
        raise RunError(
            f"run.dir: {plan.directory.path} is in use by job {status.job.id}, which is {status.state}. "
            "Stop it with `rlvr stop`, or choose another run.dir."
        )
    if status.job and slurm.available():  # SLURM says that it is over, but it may not know that itself.
        take_over(
            plan.directory,
            slurm.JobAttempt(status.job.id, sys.maxsize),
            plan.config.compute.disk_delay_seconds,
        )
    with owned(plan.directory):
        stored = without_secrets(plan.config.model_dump())
        stored["run"]["dir"] = str(plan.directory.path)
        identity: dict[str, Any] = {
            "model": plan.model.name,
            "revision": plan.model.revision,
            "data_hash": plan.data_hash(),
        }
        if plan.config.eval.only:
            identity["evaluation"] = evaluation_hash(plan.config, plan.template)
        if plan.judge:
            identity |= {"judge": plan.judge.name, "judge_revision": plan.judge.revision}
        if plan.reward_models:
            identity["reward_models"] = {key: {m.name: m.revision} for key, m in plan.reward_models.items()}
        code = describe_code(plan.template.folder)
        steps = plan.checkpoints.steps()
        if not steps and plan.directory.final.exists():
            raise RunError(
                f"run.dir: {plan.directory.path} has a final/ but no checkpoint to go on from. "
                "Choose another run.dir; model.name can be that final/."
            )
        changes = _check_resume(plan, steps[-1], stored, identity, code) if steps else []
        if (
            steps[-1:] == [plan.config.train.steps]
            and status.state == "finished"
            and plan.directory.final.exists()
        ):
            log.info(f"{plan.directory.path} is finished. Raise train.steps, or choose another run.dir.")
            yield False
            return
        if steps:
            log.info(
                f"Resuming from step {steps[-1]}." + "".join(f"\n  changed: {change}" for change in changes)
            )
        plan.directory.record_launch(
            identity, stored, code | identity | {"model_folder": str(plan.model.folder)}
        )
        yield True


def _check_resume(
    plan: Plan, step: int, new: dict[str, Any], identity: dict[str, Any], code: dict[str, Any]
) -> list[str]:
    """Refuse a resume that would not continue the same experiment, and list what has changed."""
    if step > plan.config.train.steps:
        raise RunError(f"This run is at step {step}, past train.steps. Raise it, or choose another run.dir.")
    old = validate(plan.directory.stored_config()).model_dump()  # with defaults for keys added since
    old["model"]["name"] = new["model"]["name"]  # the same model, perhaps by another path
    old["data"]["hash"], new = plan.directory.identity()["data_hash"], new | {"data": dict(new["data"])}
    new["data"]["hash"] = identity["data_hash"]
    changes = check_changes(old, new, allowed=plan.config.run.allow_changes)
    last = plan.directory.last_launch()
    changes += [part for part in ("commit", "diff", "template", "packages") if last.get(part) != code[part]]
    return changes
