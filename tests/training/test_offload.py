"""The trainer's state moves to host buffers and back. A CPU goes through the same steps, but for pinning."""

import errno
import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.training import host_memory
from rlvr.training.host_memory import HostBuffers, available_bytes, pin
from rlvr.training.offload import Offload
from rlvr.training.ranks import Ranks, local_shard
from rlvr.training.update import Updater
from tests.tiny import CPU, assert_identical, make_policy, on_ranks, random_samples, save_model, state_of

KL = {"kl_coef": 0.1}
GIB = 2**30


def offloading_policy(folder, hardware=CPU, **train):
    policy = make_policy(folder, KL, hardware=hardware, **train)
    policy.backend.state_on_gpu = True
    return policy


def every_tensor(policy):
    """List this rank's part of the weights, the optimizer's state and the reference."""
    with policy.reference() as reference:
        weights = [*policy.scorer.parameters(), *reference.parameters()]
    moments = [tensor for state in policy.optimizer.state.values() for tensor in state.values()]
    return [local_shard(tensor.detach()) for tensor in weights + moments]


def check_training_is_unchanged(folder, **train):
    moving = offloading_policy(folder, **train)
    staying = make_policy(folder, KL, **train)
    with mock.patch("rlvr.training.offload.HostBuffers", wraps=HostBuffers) as made:
        for step in (1, 2, 3):
            before = every_tensor(moving)
            moving.offload()
            for tensor in before:  # Nothing may go on using the memory that a GPU would have lost.
                tensor.fill_(torch.nan)
            assert_identical(state_of(moving), state_of(staying))
            moving.onload()
            results = [Updater(policy).update(random_samples(), step) for policy in (moving, staying)]
            assert results[0] == results[1]
    assert_identical(state_of(moving), state_of(staying))
    assert made.call_count == 2  # for what is trained, and for what is frozen


@pytest.mark.parametrize("rank", [0, 4])
def test_offloading_between_steps_changes_nothing(tiny, rank):
    check_training_is_unchanged(tiny(), lora={"rank": rank})


def check_shards(folder):
    check_training_is_unchanged(folder)
    check_training_is_unchanged(folder, lora={"rank": 1})  # One rank has none of an adapter's rows.


def test_offloading_uneven_shards_changes_nothing(tmp_path):
    on_ranks(check_shards, save_model(tmp_path, vocab_size=261, intermediate_size=63))


def test_each_move_waits_once_and_frozen_weights_go_out_once(tiny):
    policy = offloading_policy(tiny())
    with (
        mock.patch.object(Offload, "_wait") as wait,
        mock.patch.object(
            Offload, "_queue_copies", autospec=True, side_effect=Offload._queue_copies
        ) as queue,
    ):
        for move in (policy.offload, policy.offload, policy.onload, policy.onload, policy.offload):
            move()
    assert wait.call_count == 3
    trained = len(policy.weights)
    assert [len(call.args[1]) for call in queue.call_args_list] == [trained, 4 * trained, 4 * trained]


def test_state_that_does_not_fit_the_device_stays_whole_on_the_host(tiny):
    policy = offloading_policy(tiny())
    expected = state_of(policy)
    policy.offload()
    with mock.patch.object(Offload, "_wait", side_effect=MemoryError), pytest.raises(MemoryError):
        policy.onload()
    assert_identical(state_of(policy), expected)
    policy.onload()
    assert_identical(state_of(policy), expected)


def test_buffers_take_the_size_of_their_tensors():
    tensors = [torch.ones(2**18 + 1), torch.ones(0, 3), torch.ones(()), torch.ones(3, 5).bfloat16()]
    buffers = HostBuffers(tensors).buffers
    assert [(each.shape, each.dtype) for each in buffers] == [(each.shape, each.dtype) for each in tensors]
    assert [each.untyped_storage().nbytes() for each in buffers] == [each.nbytes for each in tensors]
    assert buffers[-1].data_ptr() - buffers[0].data_ptr() == 2**20 + 2 * host_memory.ALIGNMENT


def test_a_host_without_room_names_the_cure():
    refusal = OSError(errno.ENOMEM, "Cannot allocate memory")
    with mock.patch("mmap.mmap", side_effect=refusal), pytest.raises(RunError, match="memory_gb_per_gpu"):
        HostBuffers([torch.ones(1)])


@pytest.mark.parametrize("error", [0, 2])
def test_pinning_ends_with_its_owner_and_a_refusal_is_only_a_warning(monkeypatch, warnings_log, error):
    runtime = SimpleNamespace(cudaHostRegister=mock.Mock(return_value=error), cudaHostUnregister=mock.Mock())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    block = torch.empty(4096, dtype=torch.uint8)
    owner = HostBuffers([])
    pin(block, owner)
    runtime.cudaHostRegister.assert_called_once_with(block.data_ptr(), 4096, 0)
    runtime.cudaHostUnregister.assert_not_called()
    del owner
    gc.collect()
    assert runtime.cudaHostUnregister.call_args_list == ([] if error else [mock.call(block.data_ptr())])
    assert ("Cannot pin" in warnings_log()) == bool(error)


@pytest.mark.parametrize(
    ("line", "top", "files", "prefix"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current"), ""),
        ("4:memory:/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_free_memory_is_what_the_job_has_left(tmp_path, monkeypatch, line, top, files, prefix):
    (tmp_path / "own").write_text(f"9:name=systemd:/\n{line}\n")
    for group, limit in {"job": 10 * GIB, "job/step": 2**63 if top else "max"}.items():
        folder = tmp_path / top / group
        folder.mkdir(parents=True)
        (folder / files[0]).write_text(f"{limit}\n")
        (folder / files[1]).write_text(f"{9 * GIB}\n")
        (folder / "memory.stat").write_text(f"{prefix}active_file {GIB}\n{prefix}inactive_file {GIB}\n")
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    for on_node, expected in [(500 * GIB, 3 * GIB), (2 * GIB, 2 * GIB)]:
        with mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(available=on_node)):
            assert available_bytes() == expected


def check_on_a_gpu(folder, *, sharded=False):
    hardware = Hardware.choose("cuda", "fp32")
    policy = make_policy(folder, KL, hardware=hardware)
    assert policy.ranks.sharded == sharded
    assert policy.scorer.tree and policy.scorer.chunked_head
    addresses = []
    for step in (1, 2):
        Updater(policy).update(random_samples(), step)
        expected = [tensor.cpu() for tensor in every_tensor(policy)]
        before = torch.cuda.memory_allocated()
        policy.offload()
        assert before - torch.cuda.memory_allocated() >= sum(tensor.nbytes for tensor in expected)
        assert all(tensor.is_pinned() for tensor in every_tensor(policy))
        addresses.append([tensor.data_ptr() for tensor in every_tensor(policy)])
        policy.onload()
        assert all(tensor.is_cuda for tensor in every_tensor(policy))
        assert_identical([tensor.cpu() for tensor in every_tensor(policy)], expected)
    assert addresses[0] == addresses[1]


@pytest.mark.gpu
def test_a_gpu_is_left_for_the_same_pinned_buffers_every_time(tiny):
    check_on_a_gpu(tiny())


def check_fsdp_on_a_gpu(folder):
    """Shard over a single rank, so that one GPU is enough."""
    made = Ranks.__init__

    def always_sharded(self, *arguments, **options):
        made(self, *arguments, **options)
        self.sharded = True

    with mock.patch.object(Ranks, "__init__", always_sharded):
        check_on_a_gpu(folder, sharded=True)


@pytest.mark.gpu
def test_fsdp_leaves_a_gpu_too(tiny):
    on_ranks(check_fsdp_on_a_gpu, tiny(), ranks=1, backend="cpu:gloo,cuda:nccl")
