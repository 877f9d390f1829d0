"""The training loop. In each step the policy proposes tasks, tries to solve them, and learns both roles."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

import rlvr

from .roles import proposed_task, proposer_reward


def check_config(config: Any) -> None:
    """Refuse what this loop cannot do. The launch calls this before it queues anything."""
    if config.algorithm.estimator["_target_"] in ("gae", "prime"):
        raise ValueError("this loop trains no critic or process reward model. Choose another algorithm.")


async def train(run: rlvr.Run) -> None:
    """Train to the last step. A resumed run starts here again, with `run.step` where it was."""
    await run.evaluate()
    while not run.done:
        async with run.training_step():  # It counts as a whole or not at all.
            proposals = await propose(run)
            solutions = await solve_and_rate(run, proposals)

            # A batch for each role, so that no estimator compares a proposal with a solution.
            batches = {"proposer": run.batch(proposals), "solver": run.batch(solutions)}
            for role, batch in batches.items():
                await batch.estimate_advantages()
                if batch.episodes:
                    run.log({f"{role}/reward": batch.rewards.mean()})
            await run.update(list(batches.values()))
        await run.sync_weights()
        await run.evaluate()  # These two act only when they are due.
        await run.checkpoint()


async def propose(run: rlvr.Run) -> list[rlvr.Group]:
    """Sample `rollout.prompts_per_step` proposals, in whole groups."""
    rollout = run.config.rollout
    number = math.ceil(rollout.prompts_per_step / rollout.group_size)
    if not rollout.max_staleness:
        return await run.rollout(run.take(number))

    while run.can_prefetch:  # Later steps' proposals start now. Their solutions have to wait for them.
        run.prefetch(run.take(number))
    return await run.prefetched()


async def solve_and_rate(run: rlvr.Run, proposals: list[rlvr.Group]) -> list[rlvr.Group]:
    """Roll out each proposed task once, and score its proposals by how that went."""
    proposed = []
    for group in proposals:
        for episode in group.episodes:
            task = proposed_task(group.task, episode) if episode.score else None
            if task and run.is_held_out(task):
                episode.score = None  # It is no fault of the proposer's, and must not be trained on.
            elif task:
                proposed.append((episode, task))

    copies = Counter(task.id for _, task in proposed)
    distinct = {task.id: task for _, task in proposed}
    solutions = dict(zip(distinct, await run.rollout(distinct.values()), strict=True))
    run.log({"proposer/new_tasks": len(distinct)})

    for episode, task in proposed:
        verdicts = [bool(each.score.correct) for each in solutions[task.id].episodes if each.score]
        episode.score = proposer_reward(fmean(verdicts), copies[task.id]) if verdicts else None
    return list(solutions.values())
