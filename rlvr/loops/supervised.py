"""The default loop of SFT and preferences. It uses public names only, and their templates have a copy."""

import rlvr


async def train(run: rlvr.Run) -> None:
    """Train to the last step. A resumed run starts here again, with `run.step` where it was."""
    await run.evaluate()
    while not run.done:
        async with run.training_step():  # It counts as a whole or not at all.
            tasks = run.take(run.config.train.batch_size)
            batch = run.demonstrations(tasks)
            # `batch.advantages` has each token's label. In SFT that is 1, and it weighs the token's loss.
            await run.update(batch)
        await run.evaluate()  # These two act only when they are due.
        await run.checkpoint()
