"""Tiny mixtures of experts of each family that router replay serves, and tiny hybrids."""

import json
from dataclasses import replace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rlvr.experts import RoutedExperts
from rlvr.training.packing import path_length
from rlvr.types import Turn
from tests.tiny import COMMON, make_tokenizer, own_logprobs

EXPERTS = 8
TOP_K = 2
QWEN = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 32}
SHARED = {"shared_expert_intermediate_size": 32}
MIXTRAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GROUPED = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
MIXTURES = {
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen2_moe": QWEN | SHARED | {"norm_topk_prob": False, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_next": QWEN | SHARED | HYBRID,
    "qwen3_5_moe_text": QWEN | SHARED | HYBRID,
    "olmoe": QWEN,
    "mixtral": MIXTRAL,
    "gpt_oss": MIXTRAL | {"sliding_window": 5},
    "deepseek_v3": GROUPED | LATENT,
    "glm4_moe": GROUPED,
}
SETTINGS = MIXTURES | {"qwen3_5_text": HYBRID}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def make_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **COMMON | SETTINGS[family] | changes)
    return _livened(AutoModelForCausalLM.from_config(config))


def save_model(folder, family, **changes):
    make_model(family, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def save_mostly_idle(folder, family, **changes):
    """Save a mixture that uses few of its experts, so that an update changes few weights, even in fp32.

    It has more experts than a byte can number, and uses some of the first and of the last.
    """
    model = make_model(family, num_experts=264, **changes)
    idle = torch.arange(264) % 17 != 8
    for layer in model.model.layers:
        layer.mlp.gate.weight[idle] = 0
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_with_vision_tower(folder, family, **changes):
    """Save a Qwen3.5 as the hub has it: a `Qwen3_5ForConditionalGeneration`, with its processor's config."""
    torch.manual_seed(0)
    text = COMMON | SETTINGS[family] | changes
    tower = TOWER | {"out_hidden_size": text["hidden_size"]}
    config = AutoConfig.for_model(family.removesuffix("_text"), text_config=text, vision_config=tower)
    _livened(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


class Choices(TorchFunctionMode):
    """The oracle. It notes or replaces the top-k inside a router, and leaves the family's code to weigh it.

    Args:
        forced: [tokens, layers with experts, top k], for as many of the first tokens as are to be forced.
    """

    def __init__(self, forced=None):
        super().__init__()
        self.forced = forced
        self.made = []
        """The [tokens, top k] of each layer so far."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is not torch.topk or arguments[0].shape[-1] != EXPERTS:
            return result
        chosen = result.indices.clone()
        if self.forced is not None:
            chosen[: len(self.forced)] = torch.as_tensor(self.forced[: len(chosen), len(self.made)])
        self.made.append(chosen)
        return arguments[0].gather(-1, chosen), chosen


def layers_with_experts(model):
    return [number for number, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")]


@torch.no_grad()
def own_experts(model, tokens):
    """Return the [tokens, layers with experts, top k] that a model chooses for one sequence, sorted."""
    with Choices() as choices:
        model(input_ids=torch.tensor([list(tokens)]), use_cache=False)
    return torch.stack(choices.made, 1).sort().values.numpy()


def forced_logprobs(model, sample):
    """Return a sample's log-probabilities from the model's own forward pass, through its recorded experts."""
    forced = sample.experts.array()[:, layers_with_experts(model)] if sample.experts else None
    with Choices(forced):
        return own_logprobs(model, list(sample.prompt_ids), list(sample.sampled_ids))


def with_random_experts(samples, layers=2, count=EXPERTS):
    """Give each sample experts of its own, so that those of a group disagree about their prompt."""
    rng = np.random.default_rng(0)
    recorded = []
    for sample in samples:
        experts = rng.random((path_length(sample), layers, count)).argsort()[..., :TOP_K]
        recorded.append(replace(sample, experts=RoutedExperts(experts.astype(np.uint8))))
    return recorded


class ThreeTurns:
    """An environment whose conversation grows."""

    def __init__(self, task):
        self.task = task
        self.turns = 0

    def reset(self):
        return self.task.messages

    def step(self, reply):
        self.turns += 1
        return Turn("Go on.", done=self.turns == 3)


@torch.no_grad()
def _livened(model):
    """Change the starting values under which a mistake would not show."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # The recurrent state must last for more than a few tokens.
            tensor.fill_(-3)
        if name.endswith("e_score_correction_bias"):  # It takes part in the choice, and not in the weights.
            tensor.normal_(std=0.1)
    return model.eval()
