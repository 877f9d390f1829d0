"""The one loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from rlvr.errors import RunError
from rlvr.runtime.core import Run
from rlvr.runtime.reinforcement import ReinforcedRun
from rlvr.runtime.supervised import SupervisedRun
from rlvr.tracking.metrics import rollout_metrics, speed_metrics
from rlvr.types import Metrics

R = TypeVar("R", bound=Run)


async def train(run: R, step: Callable[[R, Metrics], Awaitable[None]]) -> None:
    """Train to the end of the stage. A run that is interrupted, or stops for a known reason, saves first."""
    async with run.started():
        try:
            if before := await run.evaluate():
                run.records.add_metrics(run.step, before)
                await run.checkpoint(always=True)  # A resumed step keeps the result.
            while run.step < run.plan.last_step:
                metrics = {}
                try:
                    await step(run, metrics)
                    run.terminal.show_step(run.step, metrics)
                    metrics |= await run.evaluate()
                finally:
                    if metrics:  # The update is in the weights, so its line is written whatever came after.
                        run.records.add_metrics(run.step, metrics)
                await run.checkpoint()
        except asyncio.CancelledError:
            await run.checkpoint(always=True)
            raise
        except RunError:
            with suppress(RunError):  # The trainer may be what failed, and the first error is the cause.
                await run.checkpoint(always=True)
            raise
        await run.checkpoint(always=True)
        await run.records.flush()
        if run.step == run.config.train.steps:
            await run.export()


async def reinforce(run: ReinforcedRun, metrics: Metrics) -> None:
    """Roll out, update, and hand the new weights to the engine."""
    start, idle = time.perf_counter(), run.players.gateway.idle_seconds
    groups = await run.rollout()  # With staleness, later steps' rollouts go on from here.
    await run.staged()
    with run.interrupts.held():
        metrics |= await run.learn(groups) | rollout_metrics(groups, run.step - 1)
        run.records.add_groups("train", run.step, groups)
        metrics |= run.terminal.seconds("rollout", "update") | {"seconds": time.perf_counter() - start}
    await run.sync_weights()
    metrics |= run.terminal.seconds("sync")
    metrics |= speed_metrics(metrics, time.perf_counter() - start, run.players.gateway.idle_seconds - idle)


async def supervise(run: SupervisedRun, metrics: Metrics) -> None:
    """Learn from the next demonstrations or preferences."""
    start, tasks = time.perf_counter(), run.tasks.take(run.config.train.batch_size)
    samples = run.samples(tasks.values())
    await run.staged()
    with run.interrupts.held():
        metrics |= await run.update(partial(run.trainer.update, "policy", samples), tasks) | {
            "seconds": time.perf_counter() - start
        }
