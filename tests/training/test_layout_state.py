"""What leaves and enters the ranks under a layout: models, checkpoints, offloads and the engines' weights."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from rlvr.models.stored_weights import StoredTensor
from rlvr.training.ranks import full_tensor, local_shard
from rlvr.training.shard_reader import ShardReader
from rlvr.training.weight_sync import shared_memory
from rlvr.training.weight_sync.reading import apply_difference, read_full_version, read_memory
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.weight_sync.versions import VersionWriter
from tests.layouts import Case, save_models
from tests.tiny import CPU, assert_identical, on_ranks, random_samples, state_of

BF16 = replace(CPU, dtype=torch.bfloat16)
SAMPLES = random_samples(2)
TENSOR = {"tensor": 2}
EXPERT = {"expert": 4}
BOTH = {"tensor": 2, "expert": 4}
SPLITS = [("awkward", TENSOR), ("sparse", BOTH), ("gpt_oss", {"expert": 2})]
"""Each has shards of unequal size, or weights that are stored in another form than they are held."""


def whole_weights(learner):
    return {name: full_tensor(weight.detach()).clone() for name, weight in learner.weights.items()}


def as_transformers_saves(weights, base, folder):
    """Return the tensors of the file that one process would write for these weights, in bf16."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.load_state_dict(weights, strict=False)  # It lacks only the second name of a tied weight.
    if dist.get_rank() == 0:  # On any other, transformers would write nothing.
        model.save_pretrained(folder)
    dist.barrier()
    return load_file(folder / "model.safetensors")


def check_resuming(folder):
    """Hand checkpoints from one process through two layouts. The test then loads the last."""
    for model, layouts in [("awkward", [TENSOR, {"tensor": 4}]), ("sparse", [BOTH, TENSOR])]:
        checkpoint = folder / f"{model}-alone"
        for number, layout in enumerate(layouts):
            worker = Case(model).start(folder, layout, checkpoint=checkpoint)
            assert_identical(state_of(worker._policy), torch.load(checkpoint.with_suffix(".pt")))

            worker.update("policy", SAMPLES, 1)
            checkpoint = folder / f"{model}-{'last' if layout is layouts[-1] else number}"
            save_checkpoint(worker._policy, checkpoint)


def save_checkpoint(learner, checkpoint):
    """Write a checkpoint, and beside it the state that it must give back."""
    learner.save(checkpoint)
    state = state_of(learner)
    if learner.ranks.rank == 0:
        torch.save(state, checkpoint.with_suffix(".pt"))
    learner.ranks.wait_for_disks()


def check_publishing(folder):
    """Shared memory, differences and final/ all hold the weights as transformers would save them."""
    for number, (model, layout) in enumerate(SPLITS):
        out = folder / f"published-{number}"
        policy = Case(model).start(folder, layout, BF16)._policy
        holds = policy.ranks.rank == 0
        staged = StagedWeights(policy, holds=holds, shared=shared_memory.SUPPORTED)
        writer = VersionWriter(staged, out, differences=True)
        staged.refresh(0)
        first = writer.write() if holds else None

        with torch.no_grad():
            for weight in policy.weights.values():
                local_shard(weight).view(-1)[::50] += 0.1 * (1 + policy.ranks.rank)
        weights = whole_weights(policy)
        policy.backend.state_on_gpu = True
        policy.offload()  # A colocated trainer has left the GPU by the time of an export.
        staged.refresh(1)
        policy.export(out / "final")
        expected = as_transformers_saves(weights, folder / model, out / "expected")
        if not holds:
            continue

        assert_identical(read_memory(staged.address, 1) if staged.address else staged.tensors, expected)
        from_disk = read_full_version(first.folder / "model.safetensors", 0)
        apply_difference(from_disk, writer.write().difference)
        assert_identical(from_disk, expected)
        final = AutoModelForCausalLM.from_pretrained(out / "final")
        assert_identical(dict(final.named_parameters()), weights)
        staged.close()


def check_offloading(folder):
    """Leaving the device between steps changes nothing."""
    case = Case("sparse", algorithm={"kl_coef": 0.1})
    moving, staying = case.start(folder, BOTH), case.start(folder, BOTH)
    moving._policy.backend.state_on_gpu = True
    for step in (1, 2):
        left_behind = [local_shard(weight.detach()) for weight in moving._policy.weights.values()]
        moving.offload()
        for tensor in left_behind:
            tensor.fill_(torch.nan)
        assert (
            moving.update("policy", SAMPLES, step)["loss"] == staying.update("policy", SAMPLES, step)["loss"]
        )
    assert_identical(state_of(moving._policy), state_of(staying._policy))


def check_loading(folder):
    """A rank reads and keeps a quarter of each model, and never has two whole layers."""
    read_bytes = []
    read = StoredTensor.read

    def counted_read(*arguments):
        tensor = read(*arguments)
        read_bytes.append(tensor.nbytes)
        return tensor

    made_whole = []
    take_whole = ShardReader.take_whole

    def noted_take_whole(reader, weights):
        gc.collect(1)
        assert not [each for each in made_whole if each() is not None]
        weights = list(weights)
        take_whole(reader, weights)
        made_whole.extend(weakref.ref(weight) for weight in weights if weight is local_shard(weight))

    with (
        mock.patch.object(StoredTensor, "read", counted_read),
        mock.patch.object(ShardReader, "take_whole", noted_take_whole),
    ):
        policy = Case("sparse", teacher="sparse").start(folder, BOTH)._policy

    model_bytes = 4 * sum(weight.numel() for weight in policy.weights.values())
    assert made_whole
    assert sum(read_bytes) == 2 * model_bytes / 4
    for scorer in (policy.scorer, policy.teacher):
        assert sum(local_shard(weight).nbytes for weight in scorer.parameters()) == model_bytes / 4


def check_grouped_kernels(folder):
    """In both passes, a rank multiplies by its own three experts at once, in the compute type."""
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if "grouped_mm" in str(function):
                left, right, offsets = arguments[:3]
                seen.add((left.dtype, right.dtype, len(offsets)))
            return function(*arguments, **options or {})

    worker = Case("sparse").start(folder, EXPERT, BF16)
    with Watching():
        worker.update("policy", SAMPLES, 1)
    assert seen == {(torch.bfloat16, torch.bfloat16, 3)}


def run_checks(folder):
    for check in CHECKS:
        check(folder)


CHECKS = [
    check_resuming,
    check_publishing,
    check_offloading,
    check_loading,
    check_grouped_kernels,
]


def test_state_comes_and_goes_unchanged_under_every_layout(tmp_path):
    """One set of four ranks makes all the checks. A failure's traceback names its check."""
    save_models(tmp_path, ["awkward", "sparse", "gpt_oss"])
    for model in ("awkward", "sparse"):
        alone = Case(model).start(tmp_path, {})
        alone.update("policy", SAMPLES, 1)
        save_checkpoint(alone._policy, tmp_path / f"{model}-alone")

    on_ranks(run_checks, tmp_path, ranks=4)

    for model in ("awkward", "sparse"):
        alone = Case(model).start(tmp_path, {}, checkpoint=tmp_path / f"{model}-last")
        assert_identical(state_of(alone._policy), torch.load(tmp_path / f"{model}-last.pt"))
