"""The sizes in some published models' config.json, and folders that hold nothing more."""

import json

from benchmarks.fake_update import QWEN3_30B_A3B
from tests.tiny import make_tokenizer

KEYS = [
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
]
SIZES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["llama", 576, 1536, 30, 9, 3, 64, 49152, 8192, True],
    "Qwen/Qwen2.5-1.5B-Instruct": ["qwen2", 1536, 8960, 28, 12, 2, 128, 151936, 32768, True],
    "Qwen/Qwen2.5-7B-Instruct": ["qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 32768, False],
    "Qwen/Qwen2.5-Coder-7B-Instruct": ["qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 32768, False],
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": ["qwen2", 1536, 8960, 28, 12, 2, 128, 151936, 131072, False],
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-14B": ["qwen2", 5120, 13824, 48, 40, 8, 128, 152064, 131072, False],
    "Qwen/Qwen3-8B": ["qwen3", 4096, 12288, 36, 32, 8, 128, 151936, 40960, False],
    "Qwen/Qwen3-32B": ["qwen3", 5120, 25600, 64, 64, 8, 128, 151936, 40960, False],
}
CONFIGS = {name: dict(zip(KEYS, sizes, strict=True)) for name, sizes in SIZES.items()}
CLASSIFIER = {"architectures": ["AnyForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
DELTA_NET = {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
CONFIGS |= {
    "Qwen/Qwen2.5-VL-7B-Instruct": CONFIGS["Qwen/Qwen2.5-7B-Instruct"]
    | {"model_type": "qwen2_5_vl", "max_position_embeddings": 128000, "vision_config": QWEN_TOWER},
    "Qwen/Qwen3-30B-A3B": QWEN3_30B_A3B,
    "made-up/Unfamiliar-MoE": QWEN3_30B_A3B | {"model_type": "unheard_of"},
    "made-up/Hybrid": CONFIGS["Qwen/Qwen3-8B"] | DELTA_NET,
    "made-up/Mamba-Hybrid": CONFIGS["Qwen/Qwen3-8B"] | {"model_type": "falcon_h1", "mamba_d_state": 128},
    "made-up/Cohere": CONFIGS["Qwen/Qwen3-8B"] | {"model_type": "cohere", "use_qk_norm": True},
    "made-up/Reward-8B": CONFIGS["Qwen/Qwen3-8B"] | CLASSIFIER,
    "made-up/Reward-135M": CONFIGS["HuggingFaceTB/SmolLM2-135M-Instruct"] | CLASSIFIER,
    "made-up/Unfamiliar-32B": CONFIGS["Qwen/Qwen3-32B"] | {"model_type": "unheard_of"},
    "made-up/Quantized-32B": CONFIGS["Qwen/Qwen3-32B"]
    | {"quantization_config": {"quant_method": "awq", "bits": 4}},
    "made-up/Shapeless": {"model_type": "unheard_of"},
}


def write_site(folder):
    """Make a `compute.model_folder` whose models have empty weights."""
    tokenizer = make_tokenizer()
    for name, config in CONFIGS.items():
        tokenizer.save_pretrained(folder / name)
        (folder / name / "config.json").write_text(json.dumps(config))
        (folder / name / "model.safetensors").touch()
    return folder
