"""The peak memory of one rank's update, without a GPU and without weights.

The real `Learner` and `Updater` run on fake tensors, beside a fake process group, and torch's `MemTracker`
counts their bytes. Replaced are the loading, the start-up probes, every value that is read from a tensor,
and the attention kernel, by a causal one that keeps the same tensors as FlexAttention. Not counted are the
CUDA context, NCCL's buffers, kernels' workspaces and fragmentation.

`measure` changes torch and rlvr for good, so it needs a process of its own. As a command, this prints the
peak beside the dry run's estimate, for Qwen3-8B's shape or for any config.json.
"""

import argparse
import json
import random
import warnings
from dataclasses import dataclass, field
from functools import partialmethod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _sharding_prop
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, masking_utils

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.launch.estimate import update_peak_bytes
from rlvr.models.attention_hook import HOOK
from rlvr.models.hardware import Hardware
from rlvr.models.shape import Shape
from rlvr.training import learner, logprobs, passes, scorer
from rlvr.training.attention.tree import TreeAttention
from rlvr.training.config import TrainConfig
from rlvr.training.mesh import mesh_of
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.training.zero3.backend import Zero3Backend
from rlvr.training.zero3.engine import import_deepspeed
from rlvr.training.zero3.partitions import Partition
from rlvr.types import Sample

PROMPT_TOKENS = 16
"""Nearly every token is sampled, which takes the most memory."""
MICRO_BATCHES = 2
"""The second one finds the first one's gradients in memory."""
CPU = torch.device("cpu")
QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Case:
    """An update to measure. `model` is a config.json, and `train` and `algorithm` are config keys."""

    model: dict[str, Any]
    tokens: int
    ranks: int = 1
    precision: str = "bf16"
    train: dict[str, Any] = field(default_factory=dict)
    algorithm: dict[str, Any] = field(default_factory=dict)

    def spec(self) -> TrainerSpec:
        """Return the trainer's settings, with gradient checkpointing unless `train` turns it off."""
        train = {"micro_batch_tokens": self.tokens, "gradient_checkpointing": True} | self.train
        return TrainerSpec(Path(), TrainConfig(**train), AlgorithmConfig(**self.algorithm))

    def estimate(self) -> int:
        """Return the bytes that the dry run reckons with."""
        spec = self.spec()
        return update_peak_bytes(
            self.model, spec.train, spec.algorithm, ranks=self.ranks, precision=self.precision
        )


class TotalsTracker(MemTracker):
    """Counts totals only: torch's figures for each module allow just one forward pass."""

    def _pre_fw_hook(self, *_: Any) -> None: ...  # pyright: ignore[reportIncompatibleMethodOverride]
    def _post_fw_hook(self, *_: Any) -> None: ...  # pyright: ignore[reportIncompatibleMethodOverride]
    def _pre_bw_hook(self, *_: Any) -> None: ...  # pyright: ignore[reportIncompatibleMethodOverride]
    def _post_bw_hook(self, *_: Any) -> None: ...  # pyright: ignore[reportIncompatibleMethodOverride]


def measure(case: Case) -> int:
    """Update each of the case's models once, and return the peak of rank 0 in bytes."""
    warnings.filterwarnings("ignore", "The module hierarchy")
    if dist.is_initialized():
        dist.destroy_process_group()
    if case.ranks > 1 or case.spec().train.always_sharded:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=case.ranks)
        mesh_of("cpu", case.spec().train.parallel)  # A mesh needs real tensors, so it is made first.
    _stand_in(case)
    spec = case.spec()
    samples = _samples(case)
    hardware = Hardware(CPU, torch.float32 if case.precision == "fp32" else torch.bfloat16)

    with FakeTensorMode(allow_non_fake_inputs=True):
        policy = learner.Learner(spec, hardware)
        others = [learner.Learner(spec.of(role), hardware, policy) for role in spec.algorithm.other_roles]
        tracker = TotalsTracker()
        for each in [policy, *others]:
            tracker.track_external(each.scorer, each.optimizer, *_zero3_tensors(each))
        if policy._reference is not None:
            tracker.track_external(policy._reference)
        with tracker:
            for each in [policy, *others]:
                Updater(each).update(samples, 1)
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"]


def _zero3_tensors(held: learner.Learner) -> list[Tensor]:
    """List what DeepSpeed keeps outside the models and AdamW's state: partitions, masters and gradients."""
    if not isinstance(held.backend, Zero3Backend):
        return []
    engines = [held.backend._engine, *held.backend._frozen_engines]
    partitions = [weight.ds_tensor for engine in engines for weight in engine.parameters()]
    zero = held.backend._engine.optimizer
    return [*partitions, *zero.fp32_partitioned_groups_flat, zero.grad_partitions_flat_buffer]


def _samples(case: Case) -> list[Sample]:
    """Make rows that fill each rank's micro-batches. A pair of preferences shares one."""
    rng = random.Random(0)
    answers = 2 if case.spec().algorithm.form == "pairs" else 1
    length = (case.tokens - PROMPT_TOKENS) // answers + 1  # The last token is no input.
    parallel = case.spec().train.parallel
    samples = []
    for group in range(MICRO_BATCHES * case.ranks // (parallel.context * parallel.tensor)):
        prompt = rng.choices(range(case.model["vocab_size"]), k=PROMPT_TOKENS)
        for episode in range(answers):
            reply = rng.choices(range(case.model["vocab_size"]), k=length)
            advantages = [1.0 - 2 * episode] * length
            samples.append(Sample(prompt, reply, [-1.0] * length, advantages, group, episode))
    return samples


def _stand_in(case: Case) -> None:
    """Replace what needs weights or values, and give a CPU the chunk sizes of a GPU."""
    _replace(learner.Learner, "_load", lambda self, dtype, **_: _make_scorer(case, self.spec.scalar, dtype))
    _replace(TreeAttention, "__call__", _attend)
    _replace(passes.Passes, "shared", lambda self, own, samples: own)
    _replace(logprobs, "CACHED_LOGITS", 2**40)
    scorer.LOGITS_PER_CHUNK["cpu"] = scorer.LOGITS_PER_CHUNK["cuda"]
    _replace(FakeTensor, "item", lambda self: 1.0)
    _replace(FakeTensor, "__bool__", lambda self: True)
    _replace(FakeTensor, "tolist", partialmethod(_made_up_values, case))
    # On fake tensors, transformers would make a mask of length by length that it does without on real ones.
    _replace(masking_utils, "is_tracing", lambda *_: False)
    _replace(masking_utils, "find_packed_sequence_indices", lambda _: None)
    # Otherwise DTensor's unsharded scratch tensors would be counted.
    _replace(_sharding_prop, "detect_fake_mode", lambda: None)
    # Every model is on the device already, and fake weights cannot be swapped.
    _replace(torch.nn.Module, "to", lambda self, *_, **__: self)
    # FSDP2 joins meshes for a split weight, and those need real tensors.
    _replace(DeviceMesh, "_concatenate", unset_fake_temporarily()(DeviceMesh._concatenate))

    if case.spec().train.backend == "deepspeed":
        deepspeed = import_deepspeed(CPU)
        _replace(deepspeed.utils.groups, "_WORLD_GROUP", None)  # It would be the last case's.
        zero = deepspeed.runtime.zero
        _replace(zero.partitioned_param_coordinator, "assert_ints_same_as_other_ranks", lambda _: None)
        _replace(zero.stage3, "is_invalid_grad_norm", lambda _: False)
        _replace(Partition, "of", lambda values, *_: values)  # Its subclass is only for checkpoints.


def _made_up_values(tensor: Tensor, case: Case) -> list[Any]:
    """Stand in for `tolist`. A table is the rows that an expert rank sends and gets, in even shares."""
    if tensor.ndim == 1:
        return [1.0] * len(tensor)
    parallel = case.spec().train.parallel
    rows = case.tokens * case.model["num_experts_per_tok"] // (parallel.context * parallel.tensor)
    return [[rows // parallel.expert_ranks] * parallel.expert_ranks] * 2


def _replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that must exist, so that a renamed one is noticed."""
    getattr(owner, name)
    setattr(owner, name, value)


def _make_scorer(case: Case, scalar: bool, dtype: torch.dtype) -> scorer.Scorer:
    """Make a model from the case's config, on the fast paths that the probes would choose."""
    config = AutoConfig.for_model(**case.model, num_labels=1)
    kind = AutoModelForSequenceClassification if scalar else AutoModelForCausalLM
    model = kind.from_config(config, dtype=dtype)
    # Under tensor parallelism, DTensor's own lookup would mask the ids by their values.
    model.get_input_embeddings()._hf_quantized_needs_local_tp = True
    made = (scorer.ValueScorer if scalar else scorer.Scorer)(model, 1.0, fast=False)
    made.chunked_head = True
    made.tree = Shape.of(case.model).trains_as_tree
    if made.tree:
        model.set_attn_implementation(HOOK)
    return made


def _attend(_: TreeAttention, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> Tensor:
    """Attend causally. Tensors are [heads, tokens, width]."""
    operands = [x.contiguous()[None] for x in (query, key, value)]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, is_causal=True)[0][0]


def main() -> None:
    """Print a line of JSON for each number of ranks and each length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="a model's config.json")
    parser.add_argument("--experts", action="store_true", help="take Qwen3-30B-A3B's shape")
    parser.add_argument("--layers", type=int, help="keep only so many layers, which is faster")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 32768], help="in a micro-batch")
    parser.add_argument("--train", type=json.loads, default={}, help="keys under train, as JSON")
    parser.add_argument("--algorithm", type=json.loads, default={}, help="keys under algorithm, as JSON")
    options = parser.parse_args()
    model = QWEN3_30B_A3B if options.experts else QWEN3_8B
    if options.config:
        model = json.loads(options.config.read_text())
    if options.layers:
        model = model | {"num_hidden_layers": options.layers}

    for number in options.ranks:
        for tokens in options.tokens:
            case = Case(model, tokens, number, train=options.train, algorithm=options.algorithm)
            sizes = {"peak_gib": measure(case), "estimate_gib": case.estimate()}
            figures = {name: round(size / 2**30, 1) for name, size in sizes.items()}
            print(json.dumps({"ranks": number, "tokens": tokens} | figures), flush=True)


if __name__ == "__main__":
    main()
