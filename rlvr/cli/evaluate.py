"""`rlvr eval` and `rlvr try`, which roll out a template's agent and train nothing."""

import asyncio
import logging
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from rlvr.cli.new import import_root, shipped_root, templates
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.launch.main import start
from rlvr.runs.ownership import owned
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.types import Episode, Task

if TYPE_CHECKING:
    from rlvr.runtime.standalone_eval import StandaloneEval

log = logging.getLogger(__name__)


def evaluate(template: str, overrides: Sequence[str]) -> None:
    """Evaluate a model, here or as a job."""
    found = find_template(template)
    defaults = ["eval.only=true"]
    if not any(override.startswith("eval.limit=") for override in overrides):
        defaults.append("eval.limit=null")  # A template's own limit is for evaluations during training.
    overrides = [*defaults, *overrides]
    start(validate(found.compose(overrides)), found, overrides=overrides)


def try_task(template: str, overrides: Sequence[str], task: int) -> None:
    """Roll out training task number `task` on this machine, and show the episode. Nothing is stored."""
    # Every command imports this module, so what only this one needs is imported here.
    from rlvr.runtime.standalone_eval import StandaloneEval
    from rlvr.tracking.transcript import transcript

    found = find_template(template)
    with tempfile.TemporaryDirectory(prefix="rlvr-try-") as folder:
        # An evaluation of the training split starts all that an episode needs, and no trainer.
        as_evaluation = ["eval.only=true", "eval.split=train", "eval.limit=null"]
        values = found.compose(["compute=local", *overrides, *as_evaluation])
        config = validate(values | {"run": {"dir": f"{folder}/run"}})
        plan = Plan.make(config, found)
        evaluation = StandaloneEval(plan, stage=0)

        tasks = evaluation.sets[""].tasks
        if not 0 <= task < len(tasks):
            raise RunError(
                f"--task: there are {len(tasks)} training tasks. Give a number from 0 to {len(tasks) - 1}."
            )
        with owned(plan.directory):
            episode = asyncio.run(_roll_out(evaluation, plan, task, tasks[task]))
    log.info(transcript(tasks[task], episode, evaluation.chat, config.train.agents))


async def _roll_out(evaluation: "StandaloneEval", plan: Plan, number: int, task: Task) -> Episode:
    """Start the engine, and roll out one graded episode at the temperature of training."""
    from rlvr.rollout.session import Sampling

    config = plan.config
    async with AsyncExitStack() as stack:
        stack.enter_context(Interrupts().installed(plan.directory.stop_request, in_job=False))
        await evaluation.start(stack)
        collector = evaluation.rollout_worker.collector
        sampling = Sampling(config.by_stage[0].rollout.temperature)
        group = await collector.group(number, task, 1, sampling, config.seed, lambda: None)
        return group.episodes[0]


def find_template(name: str) -> Template:
    """Find a template by its folder, its package, or the name of a shipped one, and make it importable."""
    folder, root = _locate(name)
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return Template.find(".".join(folder.relative_to(root).parts))


def _locate(name: str) -> tuple[Path, Path]:
    """Return a template's folder, and the folder that its package is imported from."""
    folder = Path(name).expanduser().resolve()
    if (folder / "launch.py").is_file():
        return folder, import_root(folder)

    if name in templates():
        return templates()[name], shipped_root()

    here = Path.cwd()
    folder = here.joinpath(*name.removesuffix(".launch").split("."))
    if (folder / "launch.py").is_file():
        return folder, here

    raise RunError(
        f"There is no template {name}. Give its folder, or one of: {', '.join(sorted(templates()))}."
    )
