"""The training loop. The launch calls `train`, with the keys under `loop` in config.yaml as arguments."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt

import rlvr


def check_config(config: Any) -> None:
    """Refuse what this loop cannot do. The launch calls this before it queues anything."""
    if not config.models.teacher.name:
        raise ValueError("there is no teacher. Set models.teacher.name.")
    if config.loop.get("direction") == "forward" and not config.loop.get("top_k"):
        raise ValueError("the student's samples estimate only the reverse KL. Set loop.top_k, to 16 say.")
    if config.algorithm.estimator["_target_"] in ("gae", "prime"):
        raise ValueError("this loop trains no critic or process reward model. Choose another algorithm.")


async def train(
    run: rlvr.Run,
    coef: NonNegativeFloat = 1.0,
    top_k: NonNegativeInt = 0,
    direction: Literal["reverse", "forward"] = "reverse",
) -> None:
    """Train to the last step. A resumed run starts here again, with `run.step` where it was."""
    await run.evaluate()
    while not run.done:
        async with run.training_step():  # It counts as a whole or not at all.
            batch = run.batch(await roll_out(run))
            await batch.estimate_advantages()  # With `algorithm=distill`, these are all 0.
            if top_k:
                ids, logprobs = await run.top_k(batch, top_k, model="teacher")
                batch.set_kl_target(ids, logprobs, coef=coef, direction=direction)
            else:
                await subtract_reverse_kl(run, batch, coef)
            await run.update(batch)
        await run.sync_weights()
        await run.evaluate()  # These two act only when they are due.
        await run.checkpoint()


async def subtract_reverse_kl(run: rlvr.Run, batch: rlvr.Batch, coef: float) -> None:
    """Punish each token by how much likelier the student finds it than the teacher does."""
    teacher = await run.forward(batch, model="teacher")
    student = batch.logprobs
    if run.config.rollout.max_staleness:  # The sampler's are then those of an older student.
        student = await run.forward(batch)

    reverse_kl = student - teacher
    batch.advantages -= coef * reverse_kl
    if batch.episodes:
        run.log({"teacher/kl": reverse_kl.mean()})


async def roll_out(run: rlvr.Run) -> list[rlvr.Group]:
    """Have the student answer the next tasks."""
    number = run.config.rollout.prompts_per_step
    if not run.config.rollout.max_staleness:
        return await run.rollout(run.take(number))

    while run.can_prefetch:  # Later steps' rollouts start now, and go on beside the updates.
        run.prefetch(run.take(number))
    return await run.prefetched()
