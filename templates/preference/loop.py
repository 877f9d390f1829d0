"""The training loop. The launch calls `train`; edit it to change the method."""

import rlvr

SOURCES = ["demonstrations", "preferences"]  # With an RL algorithm, the library's own loop runs.


async def train(run: rlvr.Run) -> None:
    """Train to the last step. A resumed run starts here again, with `run.step` where it was."""
    await run.evaluate()
    while not run.done:
        async with run.training_step():  # It counts as a whole or not at all.
            tasks = run.take(run.config.train.batch_size)
            batch = run.demonstrations(tasks)
            # `batch.advantages` has each token's label: 1 in a better answer, and -1 in a worse one.
            await run.update(batch)
        await run.evaluate()  # These two act only when they are due.
        await run.checkpoint()
