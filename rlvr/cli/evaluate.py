"""`rlvr eval` and `rlvr try`, which play a template's agent and train nothing."""

import asyncio
import logging
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from rlvr.cli.new import templates
from rlvr.config.template import Template, shipped
from rlvr.errors import RunError
from rlvr.types import Episode, Task

log = logging.getLogger(__name__)


def evaluate(template: str, overrides: Sequence[str]) -> None:
    """Evaluate here, or as a job."""
    from rlvr.config.schema import validate
    from rlvr.launch.main import start

    found = find_template(template)
    whole = [] if any(override.startswith("eval.limit=") for override in overrides) else ["eval.limit=null"]
    overrides = ["eval.only=true", *whole, *overrides]
    start(validate(found.compose(overrides)), found, overrides=overrides)


def attempt(template: str, overrides: Sequence[str], task: int) -> None:
    """Play one training task on this machine, and show the episode. Nothing is stored."""
    from rlvr.config.schema import validate
    from rlvr.rollout.session import Sampling
    from rlvr.runs.ownership import owned
    from rlvr.runtime.plan import Plan
    from rlvr.runtime.standalone_eval import StandaloneEval
    from rlvr.tracking.transcript import transcript

    async def play(assessment: StandaloneEval, chosen: Task) -> Episode:
        async with AsyncExitStack() as stack:
            await assessment.start(stack)
            collector = assessment.players.collector
            sampling = Sampling(config.by_stage[0].rollout.temperature)
            return (await collector.group(task, chosen, 1, sampling, config.seed, lambda: None)).episodes[0]

    found = find_template(template)
    with tempfile.TemporaryDirectory(prefix="rlvr-try-") as folder:
        values = found.compose(
            ["compute=local", *overrides, "eval.only=true", "eval.split=train", "eval.limit=null"]
        )
        config = validate(values | {"run": {"dir": f"{folder}/run"}})
        assessment = StandaloneEval(plan := Plan.make(config, found), stage=0)
        if not 0 <= task < len(tasks := assessment.sets[""].tasks):
            raise RunError(
                f"--task: there are {len(tasks)} training tasks. Give a number from 0 to {len(tasks) - 1}."
            )
        with owned(plan.directory):
            episode = asyncio.run(play(assessment, tasks[task]))
    log.info(transcript(tasks[task], episode, assessment.chat, config.train.agents))


def find_template(name: str) -> Template:
    """Find a template by its folder, its package, or the name of a shipped one."""
    folder, here = Path(name).expanduser().resolve(), Path.cwd()
    if (folder / "launch.py").is_file():
        root = here if here in folder.parents else folder.parent
    elif name in templates():
        folder, root = templates()[name], shipped("launch.py").parents[1]
    elif (folder := here.joinpath(*name.removesuffix(".launch").split("."))).joinpath("launch.py").is_file():
        root = here
    else:
        raise RunError(
            f"There is no template {name}. Give its folder, or one of: {', '.join(sorted(templates()))}."
        )
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return Template.find(".".join(folder.relative_to(root).parts))
