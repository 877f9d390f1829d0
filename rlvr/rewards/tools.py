"""What rewards share: processes, a thread, the sandbox and the judge. Each starts when it is first used."""

import os
from collections import Counter
from collections.abc import Callable

from rlvr.rewards.config import RewardConfig
from rlvr.rewards.judge.client import JudgeClient
from rlvr.rewards.reward_model import RewardModel
from rlvr.rewards.sandbox.sandbox import Sandbox
from rlvr.rewards.workers import Workers
from rlvr.utils.concurrency import LooseThread

MAX_WORKERS = 16


class Tools:
    """Making one starts nothing."""

    def __init__(self, config: RewardConfig) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = config.grading.workers or min(cores, MAX_WORKERS)
        self._workers: dict[object, Workers] = {}
        self.thread = LooseThread()
        self.sandbox = Sandbox(config.sandbox, self._size)
        self.judge_client = JudgeClient(config.judge)
        self.models: list[RewardModel] = []

    def workers(self, warm_up: Callable[[], object]) -> Workers:
        """Return the workers that have run `warm_up`."""
        if warm_up not in self._workers:
            self._workers[warm_up] = Workers(warm_up, self._size)
        return self._workers[warm_up]

    def gpu_bytes(self, gpus: int, longest: int) -> int:
        """Return the most that reward models take of any one of the node's first `gpus` GPUs."""
        taken = Counter[int | None]()
        for model in self._models_on(gpus):
            taken[model.gpu] += model.footprint(longest).total
        return max(taken.values(), default=0)

    def gpu_share(self, gpus: int, longest: int = 0) -> float:
        """Return `gpu_bytes` as a share of a GPU's memory, which the servers there must leave free."""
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
        """End all that was started."""
        self.thread.close()
        self.sandbox.close()
        for model in self.models:
            model.close()
        for workers in self._workers.values():
            workers.close()
        await self.judge_client.close()
