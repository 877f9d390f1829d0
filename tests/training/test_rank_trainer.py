"""The driver with two real rank processes."""

import asyncio
import os
import time
from dataclasses import dataclass
from typing import Any

import psutil
import pytest
import torch.distributed as dist

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.environment import ALLOCATOR_VARIABLES, prefer_expandable_segments
from rlvr.cluster.nodes import Nodes
from rlvr.errors import LostError
from rlvr.training.config import TrainConfig
from rlvr.training.rank_trainer import RankTrainer, _why_ended
from rlvr.training.spec import TrainerSpec
from tests.tiny import CPU, random_samples

HANG_SECONDS = 4


def arrive_late(value, seconds):
    time.sleep(seconds if dist.get_rank() == 1 else 0)
    return value


@dataclass
class Late:
    """Turns into its value on arrival, and holds up rank 1 meanwhile. That rank's heartbeat goes on."""

    value: Any
    seconds: float

    def __reduce__(self):
        return arrive_late, (self.value, self.seconds)


def test_a_wait_for_another_rank_is_a_hang_in_an_update_but_not_in_an_export(tiny, tmp_path, warnings_log):
    async def run():
        compute = ComputeConfig(gpus_per_node=2, hang_seconds=HANG_SECONDS)
        spec = TrainerSpec(tiny(), TrainConfig(), AlgorithmConfig())
        trainer = RankTrainer(spec, CPU, Nodes(compute, tmp_path, tmp_path / "logs"))
        others = set(psutil.Process().children(recursive=True))
        try:
            await trainer.start(None)
            ranks = set(psutil.Process().children(recursive=True)) - others
            sockets = [each for rank in ranks for each in rank.net_connections()]
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

            samples = random_samples()
            scores = await trainer.scores("policy", samples)
            assert list(map(len, scores)) == [len(sample.sampled_ids) for sample in samples]
            await trainer.export(Late(tmp_path / "final", HANG_SECONDS + 1), CPU.dtype)
            with pytest.raises(LostError, match=r"rank 0 waited 4 s.*compute\.hang_seconds"):
                await asyncio.wait_for(trainer.update("policy", Late(samples, 600), 1, lambda *_: None), 60)
        finally:
            await trainer.close()

    asyncio.run(run())
    assert "in arrive_late" in warnings_log(), "the log has the stack of the rank that held the others up"


class NeverReady(list):
    """Samples at which a rank gets stuck, as it would on a GPU that no longer answers."""

    def __len__(self):
        if "SUBMITIT_LOCAL_JOB_ID" in os.environ:
            time.sleep(600)
        return 0

    def __iter__(self):
        return iter(range(len(self)))


def test_a_rank_that_is_stuck_on_its_own_is_found(tiny, tmp_path, warnings_log):
    async def run():
        spec = TrainerSpec(tiny(), TrainConfig(), AlgorithmConfig())
        trainer = RankTrainer(spec, CPU, Nodes(ComputeConfig(hang_seconds=HANG_SECONDS), tmp_path, tmp_path))
        try:
            await trainer.start(None)
            with pytest.raises(LostError, match="rank 0 has been silent"):
                await asyncio.wait_for(trainer.update("policy", NeverReady(), 1, lambda *_: None), 60)
        finally:
            await trainer.close()

    asyncio.run(run())
    assert "in __len__" in warnings_log()


def test_a_rank_that_nccl_aborts_is_not_blamed_on_memory(tmp_path):
    log = tmp_path / "log"
    assert "lack of host memory" in str(_why_ended(3, log, 600))
    log.write_text("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)")
    assert "rank 3 waited 600 s" in str(_why_ended(3, log, 600))


@pytest.mark.parametrize("own", [None, *ALLOCATOR_VARIABLES])
def test_ranks_get_expandable_segments_unless_the_user_has_set_the_allocator(monkeypatch, own):
    environment = {own: "max_split_size_mb:64"} if own else {}
    expected = dict(environment) or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    monkeypatch.setattr("os.environ", environment)
    prefer_expandable_segments()
    assert environment == expected
