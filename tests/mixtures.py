"""Tiny mixtures of experts of each family that router replay serves, and tiny hybrids."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny import COMMON, make_tokenizer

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


@torch.no_grad()
def _livened(model):
    """Change the starting values under which a mistake would not show."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # The recurrent state must last for more than a few tokens.
            tensor.fill_(-3)
        if name.endswith("e_score_correction_bias"):  # It takes part in the choice, and not in the weights.
            tensor.normal_(std=0.1)
    return model.eval()
