"""The training loop. The launch calls `train`; edit it to change the method."""

import rlvr

SOURCES = ["rollouts"]  # With another `algorithm.source`, such as SFT's, the library's own loop runs.


async def train(run: rlvr.Run) -> None:
    """Train to the last step. A resumed run starts here again, with `run.step` where it was."""
    await run.evaluate()
    while not run.done:
        async with run.training_step():  # It counts as a whole or not at all.
            await step(run)
        await run.sync_weights()
        await run.evaluate()  # These two act only when they are due.
        await run.checkpoint()


async def step(run: rlvr.Run) -> None:
    """Roll out, estimate the advantages, and update."""
    algorithm = run.config.algorithm
    batch = run.batch(await sample_groups(run))

    if algorithm.kl_coef and algorithm.kl_in == "reward":
        batch.penalize(algorithm.kl_coef * await run.kl(batch))
    if "process" in run.models:  # PRIME's reward model learns from the outcomes, then scores each token.
        await run.update(batch, model="process")
        batch.set_values(await run.forward(batch, model="process"), model="process")
    for critic in run.critics:  # Only PPO has any.
        batch.set_values(await run.forward(batch, model=critic), model=critic)

    await batch.estimate_advantages()
    # Change `batch.advantages` here. Like the sampler's `batch.logprobs`, it has a number for each token.
    await run.update(batch)

    for critic in run.critics:
        await run.update(batch, model=critic)


async def sample_groups(run: rlvr.Run) -> list[rlvr.Group]:
    """Return the step's graded groups."""
    wanted = run.config.rollout.prompts_per_step
    groups = await roll_out(run)

    # DAPO's dynamic sampling: a group that is all right or all wrong teaches nothing, so sample more.
    rounds = 1
    while rounds < run.config.algorithm.sampling_rounds and sum(map(run.has_spread, groups)) < wanted:
        groups += await roll_out(run)
        rounds += 1
    return groups


async def roll_out(run: rlvr.Run) -> list[rlvr.Group]:
    """Run the agent on the next tasks, and grade it."""
    if not run.config.rollout.max_staleness:
        return await run.rollout(next_tasks(run))

    while run.can_prefetch:  # Later steps' rollouts start now, and go on beside the updates.
        run.prefetch(next_tasks(run))
    return await run.prefetched()


def next_tasks(run: rlvr.Run) -> list[rlvr.Task]:
    """Choose the tasks of one rollout."""
    return run.take(run.config.rollout.prompts_per_step)
