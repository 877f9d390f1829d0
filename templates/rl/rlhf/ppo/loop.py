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
    """Take one step of PPO: the critic values each token, and then both it and the policy learn."""
    algorithm = run.config.algorithm
    batch = run.batch(await sample_groups(run))

    # As in InstructGPT, each token pays for its distance from the starting model.
    if algorithm.kl_coef and algorithm.kl_in == "reward":
        batch.penalize(algorithm.kl_coef * await run.kl(batch))

    # With `algorithm=prime`, a reward model takes the critic's place, and learns first.
    if "process" in run.models:
        await run.update(batch, model="process")
        batch.set_values(await run.forward(batch, model="process"), model="process")

    # There is one critic, and in PPO-Lagrangian a second one for costs.
    for critic in run.critics:
        values = await run.forward(batch, model=critic)
        batch.set_values(values, model=critic)

    # GAE turns the rewards and the values into the policy's advantages, and the critic's returns.
    await batch.estimate_advantages()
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
