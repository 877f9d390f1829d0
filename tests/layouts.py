"""Train under a parallel layout, and compare with one process on plain rows.

tests/training/test_layouts.py runs some cases, and benchmarks/layouts.py all of them.
"""

from dataclasses import dataclass, field, replace
from functools import partialmethod
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.training.config import TrainConfig
from rlvr.training.ranks import full_tensor
from rlvr.training.routing.agreement import agree_on_experts
from rlvr.training.scorer import Scorer
from rlvr.training.spec import TrainerSpec
from rlvr.training.worker import Worker
from rlvr.types import KlTarget
from tests.mixtures import with_random_experts
from tests.tiny import (
    COMMON,
    CPU,
    FAMILIES,
    LOSSES,
    PREFERENCES,
    forking_samples,
    gradient_of,
    make_tokenizer,
    off_policy_samples,
    on_ranks,
    random_pairs,
    random_samples,
    sample,
    slow_decay,
)

TOLERANCE = 1e-5
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = FAMILIES["qwen3_5_text"] | {"linear_num_value_heads": 4}
SHARED_EXPERT = MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 16}
GROUPED_ROUTER = MIXTURE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
CONFIGS = FAMILIES | {
    "deepseek_v3": GROUPED_ROUTER | LATENT | {"num_key_value_heads": 8},
    # Half of each of its key biases would have a gradient of 0. Adam turns the rounding there into steps.
    "glm4": {"attention_bias": False},
    "glm4_moe": GROUPED_ROUTER | {"use_qk_norm": True},
    "gpt_oss": FAMILIES["gpt_oss"] | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo2": {},
    "olmo3": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 4},
    "phi3": {},
    "qwen2_moe": SHARED_EXPERT,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "smollm3": {},
    # Its embeddings are tied, some biases are on every tensor rank, and no number of ranks divides two sizes.
    "awkward": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "mlp_bias": True,
        "vocab_size": 263,
        "intermediate_size": 61,
    },
    # With one key head of each kind, every context rank needs a copy.
    "one key head": DELTA_NET
    | {"model_type": "qwen3_5_text", "num_key_value_heads": 1, "linear_num_key_heads": 1},
    # A few tokens leave most of its experts idle, and whole ranks without a token.
    "sparse": MIXTURE | {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 1},
}
"""What each model's config has beside `COMMON` and `HEADS`. By default its name is its `model_type`."""


def save_models(folder, names):
    """Save tiny models in folders of their names."""
    for name in names:
        torch.manual_seed(0)
        settings = {"model_type": name} | COMMON | HEADS | CONFIGS[name]
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
        with torch.no_grad():
            for weight in model.parameters():  # Biases of 0 and norms of 1 would hide mistakes.
                weight.add_(0.05 * torch.randn_like(weight))
        slow_decay(model).save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)


@dataclass
class Case:
    """What is trained, under whichever layout."""

    model: str
    samples: list = field(default_factory=random_samples)
    train: dict = field(default_factory=dict)
    algorithm: dict = field(default_factory=dict)
    teacher: str = ""

    def start(self, folder, layout, hardware=CPU, checkpoint=None):
        """Return a worker that holds the case's models."""
        spec = TrainerSpec(
            folder / self.model,
            TrainConfig(lr=1e-4, parallel=layout, **self.train),
            AlgorithmConfig(**self.algorithm),
            teacher=folder / self.teacher if self.teacher else None,
        )
        worker = Worker(spec, hardware, notify=lambda *_: None)
        worker.start(checkpoint)
        return worker


def with_kl_targets(samples):
    """Give each sampled token a target over three tokens, as distillation from a top-k does."""
    rng = np.random.default_rng(0)
    targeted = []
    for each in samples:
        ids = rng.integers(200, size=(len(each.sampled_ids), 1)) + np.arange(3)
        logprobs = rng.uniform(-4, -2, ids.shape).astype(np.float32)
        targeted.append(replace(each, kl_target=KlTarget(ids, logprobs, coef=0.5, reverse=False)))
    return targeted


ROUNDS = {"micro_batch_tokens": 40, "gradient_checkpointing": True}
KL = {"kl_coef": 0.1}
CRITIC = {"estimator": {"_target_": "gae"}}
NEAR_ZERO = [replace(each, logprobs=[-0.01] * len(each.sampled_ids)) for each in random_samples()]
"""A critic takes these as its old values. Far from its own, they would have its whole gradient clipped."""
CASES = {
    "dense": Case("qwen3", train=ROUNDS, algorithm=KL),
    "awkward sizes": Case("awkward", train={"max_grad_norm": 0.01}),
    "norms of heads": Case("glm4_moe"),
    "hybrid": Case("qwen3_5_text"),
    "mixture": Case("qwen3_moe", train=ROUNDS, algorithm=KL),
    "router replay": Case("qwen3_moe", train=ROUNDS | {"router_replay": True}, algorithm=KL),
    "idle experts and ranks": Case("sparse", [sample([4, 5], [6])], train={"gradient_checkpointing": True}),
    "critic and teacher": Case("qwen3_moe", NEAR_ZERO, algorithm=CRITIC, teacher="awkward"),
    "cpu_offload": Case("qwen3_moe", train={"cpu_offload": True}),
}

TWO_EPOCHS = {"epochs": 2, "micro_batch_tokens": 60}
CONTEXT_CASES = {
    "forks and few key heads": Case("one key head", forking_samples(), {"gradient_checkpointing": True}, KL),
    "sinks and windows": Case("gpt_oss", train=ROUNDS),
    "capped scores": Case("gemma2", forking_samples()),
    "convolutions and LoRA": Case("lfm2", train={"lora": {"rank": 4}}, algorithm=KL),
    "GSPO": Case("qwen3", off_policy_samples(), TWO_EPOCHS, LOSSES["gspo"] | {"loss": "gspo"}),
    "DPO": Case("qwen3", random_pairs(), {"micro_batch_tokens": 60}, PREFERENCES["dpo"]),
    "entropy and top-k": Case(
        "qwen3", with_kl_targets(random_samples()), {}, {"entropy_coef": 0.1}, "gemma2"
    ),
    "a hybrid critic": Case("qwen3_5_text", NEAR_ZERO, algorithm=CRITIC),
    # With one token, the queries' true gradient would be 0, and Adam turns the rounding there into steps.
    "fewer tokens than ranks": Case("one key head", [sample([4, 5], [6])]),
}
"""More cases, for the layouts that have only `context`."""


def train(worker, samples):
    """Take two steps with each trained model, and return all that is compared, as lists of tensors."""
    if (
        worker._spec.train.router_replay
    ):  # A record would not survive the pickle that brings a case to a rank.
        samples = agree_on_experts(with_random_experts(samples, count=4))
    results = {"loss": [], "grad_norm": [], "gradient": [], "weights": [], "weight_size": [], "scores": []}
    for updater in worker._updaters.values():
        for _ in range(2):
            gradient, metrics = gradient_of(updater, samples)
            results["gradient"].append(gradient)
            results["loss"].append(torch.tensor(metrics["loss"]))
            results["grad_norm"].append(torch.tensor(metrics["grad_norm"]))
        results["weights"] += [full_tensor(weight.detach()) for weight in updater.learner.weights.values()]
        results["weight_size"].append(torch.tensor(updater.learner.weight_size()))

    for model in ["policy", "teacher"] if worker._spec.teacher else ["policy"]:
        results["scores"].append(torch.cat([torch.tensor(each) for each in worker.scores(model, samples)]))
    if worker._spec.teacher:
        results["scores"].append(torch.cat([torch.tensor(each) for each in worker.entropies(samples)]))
        top_k = list(worker.top_k("teacher", samples, 3))
        if dist.is_initialized():
            dist.broadcast_object_list(top_k)  # Only rank 0 keeps it.
        results["scores"] += [torch.tensor(part).float() for part in top_k]
    return results


def train_on_plain_rows(case, folder):
    """The oracle: one process, with the model's own forward pass."""
    on_device = replace(case, train=case.train | {"cpu_offload": False})
    with mock.patch.object(Scorer, "__init__", partialmethod(Scorer.__init__, fast=False)):
        return train(on_device.start(folder, {}), case.samples)


def errors(actual, expected):
    """Return the largest error of each kind. The loss's and the weights' are absolute, the rest relative."""
    found = {}
    for kind in expected:
        pairs = list(zip(actual[kind], expected[kind], strict=True))
        if kind in ("loss", "weights"):
            each = [(ours - theirs).abs().max() for ours, theirs in pairs]
        else:
            each = [(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]
        found[kind] = torch.stack(each).max().item()  # Unlike Python's `max`, this keeps a NaN.
    return found


def _compare_on_rank(runs, folder, report):
    """Train every run under its layout. Rank 0 reports and saves the errors of all ranks."""
    results = []
    for number, (case, layout) in enumerate(runs):
        actual = train(case.start(folder, layout), case.samples)
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, errors(actual, torch.load(folder / f"expected-{number}.pt")))
        results.append(by_rank)
        if report and dist.get_rank() == 0:
            report(number, by_rank)
    if dist.get_rank() == 0:
        torch.save(results, folder / "errors.pt")


def compare(runs, ranks, folder, report=None):
    """Train each `(case, layout)` on one set of real ranks. Return each one's errors, by rank.

    `report` is called in rank 0 as each run ends, with its number and those errors.
    """
    names = {case.model for case, _ in runs} | {case.teacher for case, _ in runs if case.teacher}
    save_models(folder, names)
    expected = {}
    for number, (case, _) in enumerate(runs):
        if id(case) not in expected:
            expected[id(case)] = train_on_plain_rows(case, folder)
        torch.save(expected[id(case)], folder / f"expected-{number}.pt")

    on_ranks(_compare_on_rank, runs, folder, report, ranks=ranks)
    return torch.load(folder / "errors.pt")
