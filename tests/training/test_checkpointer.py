"""A checkpoint holds exactly the state of its step, however training goes on while it is written."""

import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rlvr.models.hardware import Hardware
from rlvr.training.checkpointer import StagedCheckpoint
from rlvr.training.update import Updater
from tests.tiny import CPU, assert_identical, make_policy, on_ranks, random_samples, state_of

PLENTY = 2**40
SOME = 200_000
"""Half of this is a third of the tiny model's state."""
PATIENCE = 120


@contextmanager
def slow_disk():
    """Let no tensor be written until the event that is yielded is set."""
    opened = threading.Event()
    lend = StagedCheckpoint.lend

    def held(self, name):
        assert opened.wait(PATIENCE), "training waited for the disk"
        return lend(self, name)

    with mock.patch.object(StagedCheckpoint, "lend", held):
        try:
            yield opened
        finally:
            opened.set()


@contextmanager
def opening_on_demand(opened):
    """Set an event only once somebody waits for the disk."""
    wait = StagedCheckpoint._wait_for_borrowed

    def waiting(self):
        if self._borrowed:
            opened.set()
        wait(self)

    with mock.patch.object(StagedCheckpoint, "_wait_for_borrowed", waiting):
        yield


def free_memory(size):
    return mock.patch("rlvr.training.checkpointer.available_bytes", return_value=size)


CASES = {
    # on a GPU, colocated, free memory at the checkpoint and after it, whether training waits for the disk
    "host, with room for a copy": (False, False, PLENTY, PLENTY, False),
    "host, with room for a part": (False, False, SOME, SOME, True),
    "host, without room": (False, False, 0, 0, True),
    "gpu, with room for the buffers": (True, False, PLENTY, 0, False),
    "gpu, without room": (True, False, 0, 0, True),
    "colocated, with room for a copy": (True, True, 0, PLENTY, False),
    "colocated, without room": (True, True, 0, 0, True),
}


def check_case(model, folder, name, hardware=CPU, **train):
    on_gpu, colocated, free_before, free_after, must_wait = CASES[name]
    policy = make_policy(model, hardware=hardware, mini_batches=2, **train)
    policy.backend.state_on_gpu = on_gpu
    updater = Updater(policy)

    def step(number):
        policy.onload()
        updater.update(random_samples(), number)
        if colocated:
            policy.offload()

    step(1)
    expected = state_of(policy)
    random_state = torch.get_rng_state()
    with slow_disk() as opened, opening_on_demand(opened):
        with free_memory(free_before):
            wait = policy.stage_checkpoint(folder)
        torch.rand(1)
        with free_memory(free_after):
            step(2)
            step(3)
        assert opened.is_set() == must_wait
        opened.set()
        wait()
    if must_wait:
        assert policy.backend.checkpointer.take_wait() > 0
        assert policy.backend.checkpointer.take_wait() == 0

    resumed = make_policy(model, hardware=hardware, mini_batches=2, **train)
    resumed.restore(folder)
    assert_identical(state_of(resumed), expected)
    assert torch.equal(torch.get_rng_state(), random_state)
    if hardware == CPU:  # A GPU adds in no fixed order.
        for number in (2, 3):
            Updater(resumed).update(random_samples(), number)
        assert_identical(state_of(resumed), state_of(policy))


@pytest.mark.parametrize("name", CASES)
def test_training_on_does_not_change_a_checkpoint(tiny, tmp_path, name):
    check_case(tiny(), tmp_path, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("host")])
def test_nor_does_training_on_a_gpu(tiny, tmp_path, name):
    check_case(tiny(), tmp_path, name, Hardware.choose("cuda", "fp32"))


def check_a_failed_write(model, folder, *, fails):
    """The error reaches every rank, and a step that was waiting for the disk goes on."""
    policy = make_policy(model)
    broken = mock.patch(
        "rlvr.training.storage._Writer._write_tensor", side_effect=OSError("Input/output error")
    )
    with free_memory(0), broken if fails else nullcontext(), slow_disk() as opened, opening_on_demand(opened):
        wait = policy.stage_checkpoint(folder)
        Updater(policy).update(random_samples(), 1)
        opened.set()
        with pytest.raises(OSError, match="Input/output error"):
            wait()
    assert not (folder / ".metadata").exists()


def test_a_failed_write_is_raised_and_blocks_no_step(tiny, tmp_path):
    check_a_failed_write(tiny(), tmp_path, fails=True)


def check_a_step_waits_for_the_slowest_disk(model, folder):
    """Otherwise rank 0 would wait in FSDP2's next collective, where that counts as a hang."""
    policy = make_policy(model)
    slow = dist.get_rank() == 1
    with free_memory(0 if slow else PLENTY), slow_disk() as opened:
        wait = policy.stage_checkpoint(folder / "checkpoint")
        if slow:
            threading.Timer(0.3, lambda: [(folder / "opened").touch(), opened.set()]).start()
        policy.backend.checkpointer.before_step()
        assert (folder / "opened").exists()
        opened.set()
        wait()


def check_ranks(model, folder):
    for name in ("gpu, with room for the buffers", "colocated, without room"):
        check_case(model, folder / name, name)
    check_case(model, folder / "cpu_offload", "host, without room", cpu_offload=True)
    check_case(model, folder / "lora", "host, with room for a copy", lora={"rank": 1})
    check_a_step_waits_for_the_slowest_disk(model, folder)
    check_a_failed_write(model, folder / "failed", fails=dist.get_rank() == 1)


def test_the_same_holds_on_two_ranks(tiny, tmp_path):
    on_ranks(check_ranks, tiny(), tmp_path)


def test_a_tensor_that_is_being_written_is_waited_for_rather_than_copied(tmp_path):
    tensor = torch.zeros(4)
    writing = threading.Event()
    waiting = threading.Event()
    seen = []

    def save(lent, _):
        writing.set()
        assert waiting.wait(PATIENCE)
        seen.append(lent.clone())

    with mock.patch("torch.save", save), opening_on_demand(waiting):
        staged = StagedCheckpoint({"only": tensor}, {}, tmp_path, None)
        assert writing.wait(PATIENCE)
        staged.release(PLENTY)
        tensor += 1
        waiting.set()
        staged.wait()
    assert_identical(seen, [torch.zeros(4)])
