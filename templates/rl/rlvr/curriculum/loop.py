"""The training loop. The launch calls `train`, with the keys under `loop` in config.yaml as arguments."""

from typing import Any, Literal

from pydantic import PositiveInt

import rlvr

from .curricula import Curriculum, Difficulty, MakeTask, PassRates


def check_config(config: Any) -> None:
    """Refuse what this loop cannot do. The launch calls this before it queues anything."""
    if config.algorithm.estimator["_target_"] in ("gae", "prime"):
        raise ValueError("this loop trains no critic or process reward model. Choose another algorithm.")


async def train(
    run: rlvr.Run,
    strategy: Literal["pass_rate", "difficulty", "uniform"],
    pool_by: str | None,
    make_task: MakeTask,
    levels: PositiveInt,
) -> None:
    """Train to the last step. A resumed run starts here again, with `run.state` as it was."""
    if strategy == "pass_rate":
        curriculum = PassRates(run, pool_by)
    elif strategy == "difficulty":
        curriculum = Difficulty(run, make_task, levels)
    else:
        curriculum = Curriculum(run)

    await run.evaluate()
    while not run.done:
        async with run.training_step():  # It counts as a whole or not at all, and so does `run.state`.
            groups = await roll_out(run, curriculum)
            curriculum.observe(groups)

            batch = run.batch(groups)
            await batch.estimate_advantages()
            await run.update(batch)
        await run.sync_weights()
        await run.evaluate()  # These two act only when they are due.
        await run.checkpoint()


async def roll_out(run: rlvr.Run, curriculum: Curriculum) -> list[rlvr.Group]:
    """Run the agent on the tasks that the curriculum chooses, and grade it."""
    number = run.config.rollout.prompts_per_step
    if not run.config.rollout.max_staleness:
        return await run.rollout(curriculum.draw(number))

    while run.can_prefetch:  # Later steps' tasks are chosen now, by what is known so far.
        run.prefetch(curriculum.draw(number))
    return await run.prefetched()
