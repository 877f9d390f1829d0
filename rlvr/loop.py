"""The one RL loop."""

import asyncio
import time
from contextlib import suppress

from rlvr.algorithms.advantages import assign_advantages
from rlvr.errors import RunError
from rlvr.run import Run
from rlvr.tracking.metrics import rollout_metrics, speed_metrics


async def train(run: Run) -> None:
    """Train to `train.steps`. A run that is interrupted, or stops for a known reason, saves first."""
    async with run.started():
        try:
            if before := await run.evaluate():
                run.records.add_metrics(run.step, before)
                await run.checkpoint(always=True)  # A resumed step keeps the result.
            while run.step < run.config.train.steps:
                await step(run)
                await run.checkpoint()
        except asyncio.CancelledError:
            await run.checkpoint(always=True)
            raise
        except RunError:
            with suppress(RunError):  # The trainer may be what failed, and the first error is the cause.
                await run.checkpoint(always=True)
            raise
        await run.checkpoint(always=True)
        await run.export()


async def step(run: Run) -> None:
    """Roll out, update, hand the new weights to the engine, and evaluate if that is due."""
    start, idle = time.perf_counter(), run.engine_idle_seconds
    tasks, groups = await run.rollout()  # With staleness, later steps' rollouts go on from here.
    samples = assign_advantages(groups, run.config.algorithm)
    metrics = {}
    try:
        with run.interrupts.held():
            metrics = rollout_metrics(groups, run.step) | await run.update(samples, tasks)
            run.records.add_groups("train", run.step, groups)
            metrics |= run.terminal.seconds("rollout", "update") | {"seconds": time.perf_counter() - start}
        await run.sync_weights()
        metrics |= run.terminal.seconds("sync")
        metrics |= speed_metrics(metrics, time.perf_counter() - start, run.engine_idle_seconds - idle)
        run.terminal.show_step(run.step, metrics)
        metrics |= await run.evaluate()
    finally:
        if metrics:  # The update is in the weights, so its line is written whatever came after it.
            run.records.add_metrics(run.step, metrics)
