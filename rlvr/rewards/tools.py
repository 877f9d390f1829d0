"""The resources that a run's rewards share. Each starts when it is first used."""

import os
from collections import Counter
from collections.abc import Callable

from rlvr.rewards.config import RewardConfig
from rlvr.rewards.judge.client import JudgeClient
from rlvr.rewards.reward_model import RewardModel
from rlvr.rewards.sandbox.remote import CodeJudge
from rlvr.rewards.sandbox.sandbox import Sandbox
from rlvr.rewards.workers import WorkerPool
from rlvr.utils.concurrency import LooseThread

MAX_WORKERS = 16


class Tools:
    """Holds what rewards run on, so that it can be closed in one place. Making one starts nothing.

    Attributes:
        thread: Runs the user's plain functions, one at a time.
        sandbox: Runs the policy's programs.
        judge_client: Sends prompts to the judge.
        code_judges: Every code-judge server in the config, by its URL.
        models: Every reward model in the config.
    """

    def __init__(self, config: RewardConfig) -> None:
        self._concurrency = config.grading.workers or min(_usable_cores(), MAX_WORKERS)
        self._pools: dict[object, WorkerPool] = {}
        self.thread = LooseThread()
        self.sandbox = Sandbox(config.sandbox, self._concurrency)
        self.judge_client = JudgeClient(config.judge)
        self.code_judges: dict[str, CodeJudge] = {}
        self.models: list[RewardModel] = []

    def workers(self, warm_up: Callable[[], object]) -> WorkerPool:
        """Return the pool of worker processes that start with `warm_up` done."""
        if warm_up not in self._pools:
            self._pools[warm_up] = WorkerPool(warm_up, self._concurrency)
        return self._pools[warm_up]

    def gpu_bytes(self, gpus: int, longest: int) -> int:
        """Return the most memory that reward models take on any one of the node's first `gpus` GPUs.

        Args:
            gpus: How many of the node's GPUs the trainer uses.
            longest: The most tokens that an episode can have.
        """
        taken: Counter[int | None] = Counter()
        for model in self._models_on(gpus):
            taken[model.gpu] += model.footprint(longest).total
        return max(taken.values(), default=0)

    def gpu_share(self, gpus: int, longest: int = 0) -> float:
        """Return `gpu_bytes` as a share of a GPU's memory, which colocated servers must leave free."""
        import torch

        if not self._models_on(gpus) or not torch.cuda.is_available():
            return 0.0
        return self.gpu_bytes(gpus, longest) / torch.cuda.get_device_properties(0).total_memory

    async def offload_models(self, gpus: int) -> None:
        """Move the reward models off the node's first `gpus` GPUs, which the trainer is about to use."""
        import torch

        if torch.cuda.is_available():
            for model in self._models_on(gpus):
                await model.offload()

    def _models_on(self, gpus: int) -> list[RewardModel]:
        """List the reward models on the node's first `gpus` GPUs. Any other has a device to itself."""
        return [model for model in self.models if model.gpu is not None and model.gpu < gpus]

    async def close(self) -> None:
        """End every thread, process and connection that was started, and free the models."""
        self.thread.close()
        self.sandbox.close()
        for model in self.models:
            model.close()
        for pool in self._pools.values():
            pool.close()
        await self.judge_client.close()


def _usable_cores() -> int:
    """Count the cores that this process may use. In a SLURM job, they can be fewer than the node's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
