"""The families of models that `train.parallel.tensor` and `train.parallel.expert` can split.

transformers has plans for more. But a wrong plan can give the right logits and a wrong gradient, which no
check at start-up would see. So a family is listed only once it has passed the comparison with one process,
`python -m benchmarks.layouts --families`.

A name is the `model_type` of a model's config, or of its `text_config` if it has one. The launcher reads this
file, so it imports no torch.
"""

DENSE_FAMILIES = frozenset(
    {
        "cohere",
        "gemma2",
        "gemma3_text",
        "glm4",
        "granite",
        "llama",
        "mistral",
        "olmo2",
        "olmo3",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_5_text",
        "smollm3",
    }
)
EXPERT_FAMILIES = frozenset(
    {
        "deepseek_v3",
        "glm4_moe",
        "gpt_oss",
        "granitemoe",
        "mixtral",
        "olmoe",
        "qwen2_moe",
        "qwen3_5_moe_text",
        "qwen3_moe",
        "qwen3_next",
    }
)
# transformers' plan for gpt-oss leaves its attention whole, so tensor ranks would repeat each other's work.
TENSOR_FAMILIES = DENSE_FAMILIES | (EXPERT_FAMILIES - {"gpt_oss"})
