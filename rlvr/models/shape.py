"""Read a model's sizes from its config.json, to estimate its memory and to check a layout.

Nothing here imports torch. Only matrices are counted. Norms and biases are about a thousandth of a model.
"""

import math
from dataclasses import dataclass
from typing import Any

from rlvr.models.fetch import ModelFiles
from rlvr.models.tower_shape import TowerShape

KNOWN_FAMILIES = frozenset(
    {
        "cohere",
        "deepseek_v3",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_oss",
        "granite",
        "lfm2",
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "qwen3_next",
    }
)
"""The families whose count of parameters is tested. Any other is read as if it were like these."""
UNGATED_FAMILIES = ("gpt2", "gpt_neox", "opt", "phi", "bert", "distilbert", "roberta", "xlm-roberta")
"""Their MLP has two matrices, not three."""
GATED_ATTENTION_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
"""The projection of their queries also makes a gate of the same width."""
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6}
"""In these families, every so many layers one has no sliding window."""

Matrices = dict[str, tuple[int, int]]
"""The input and output features of linear layers, by the names that LoRA would target."""


class UnknownShapeError(Exception):
    """A model's config lacks a size that is needed. The message is the usual key of that size."""


@dataclass(frozen=True)
class Layer:
    """One decoder layer: attention or a recurrence, and then an MLP, experts or both."""

    matrices: Matrices
    """Every linear layer but those of the routed experts."""
    query_width: int = 0
    """The width of the queries of all the heads together. It is 0 in a recurrent layer."""
    key_width: int = 0
    """The width of the keys of all the heads together, and also that of the values."""
    cached: int = 0
    """The numbers that the KV cache holds for each token."""
    window: int | None = None
    """How many tokens a layer with a sliding window sees."""
    recurrent_width: int = 0
    recurrent_heads: int = 0
    """The value heads of a gated delta net."""
    state: int = 0
    """The numbers in a recurrent layer's state, which does not grow with the sequence."""
    mlp_width: int = 0
    """The inner width of the MLP, or of the shared expert, that every token passes."""
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0


@dataclass(frozen=True)
class Shape:
    """The sizes of a language model, from which its parameters and its memory are estimated."""

    family: str
    """The config's `model_type`."""
    width: int
    """The hidden size."""
    heads: int
    key_heads: int
    """The KV heads, over which tensor parallelism can split the cache. A latent cache counts as one."""
    vocabulary: int
    tied: bool
    """Whether the output head is the embedding."""
    layers: tuple[Layer, ...]
    trains_as_tree: bool
    """Whether the trainer can merge sequences that start alike. Otherwise it packs them as rows."""
    uses_qk_norm: bool
    """The config's `use_qk_norm`, in the families that have that option."""
    quantized: bool
    tower: TowerShape | None = None
    """The vision tower, if the model is loaded with it."""

    @classmethod
    def of(cls, config: dict[str, Any], *, images: bool = False) -> "Shape":
        """Read a config.json. Of a model with several parts, only `images` adds one to the language model."""
        text = config.get("text_config") or config
        depth = _size(text, "num_hidden_layers", "n_layer", "n_layers")
        tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings", True))
        tower = None
        if images:
            tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
            try:
                tower = TowerShape.of(config, _width(text))
            except KeyError as error:
                raise UnknownShapeError(error.args[0]) from error
        return cls(
            family=text.get("model_type", ""),
            width=_width(text),
            heads=_heads(text),
            key_heads=_key_heads(text),
            vocabulary=_size(text, "vocab_size"),
            tied=tied,
            layers=tuple(_layer(text, number) for number in range(depth)),
            trains_as_tree=all(_is_on_tree(text, number) for number in range(depth)),
            uses_qk_norm=bool(text.get("use_qk_norm")),
            quantized=bool(config.get("quantization_config")),
            tower=tower,
        )

    @classmethod
    def read(cls, files: ModelFiles) -> "Shape":
        """Read the config.json of a model on the disk."""
        return cls.of(files.settings("config.json"), images=bool(files.vision))

    @property
    def embedding(self) -> int:
        """The parameters of the embedding, and of the output head."""
        return self.vocabulary * self.width

    @property
    def tower_parameters(self) -> int:
        """The parameters of the vision tower and its projector."""
        return self.tower.parameters if self.tower else 0

    @property
    def experts(self) -> int:
        """The routed experts in a layer that has any. It is 0 in a dense model."""
        return max(layer.experts for layer in self.layers)

    @property
    def recurrent_heads(self) -> int:
        """The value heads in a gated delta net. It is 0 in a model without one."""
        return max(layer.recurrent_heads for layer in self.layers)

    @property
    def has_latent_attention(self) -> bool:
        """Whether each head makes its own keys and values from one compressed cache."""
        return any("kv_b_proj" in layer.matrices for layer in self.layers)

    def expert_parameters(self, layer: Layer) -> int:
        """Count the parameters of one layer's routed experts: the gate, up and down projections of each."""
        return layer.experts * 3 * self.width * layer.expert_width

    def layer_parameters(self, layer: Layer, *, tensor_ranks: int = 1, expert_ranks: int = 1) -> int:
        """Count the parameters of one layer, or those that one of the ranks that split it computes with."""
        dense = sum(inputs * outputs for inputs, outputs in layer.matrices.values())
        router = self.width * layer.experts
        return dense // tensor_ranks + router + self.expert_parameters(layer) // expert_ranks

    def parameters(self, *, head: bool = True) -> int:
        """Count the parameters. A critic or a reward model has no output `head` over the vocabulary."""
        embeddings = 2 if head and not self.tied else 1
        in_layers = sum(self.layer_parameters(layer) for layer in self.layers)
        return in_layers + embeddings * self.embedding + self.tower_parameters


def count_parameters(model: dict[str, Any]) -> int:
    """Count the parameters of the causal model that a config.json describes."""
    return Shape.of(model).parameters()


def _size(config: dict[str, Any], *keys: str, default: int | None = None) -> int:
    """Return a size that families call by different `keys`. Of a size for each layer, take the largest."""
    for key in keys:
        value = config.get(key)
        if isinstance(value, list):
            value = max((item for item in value if isinstance(item, int)), default=0)
        if isinstance(value, int) and value > 0:
            return value
    if default is None:
        raise UnknownShapeError(keys[0])
    return default


def _width(config: dict[str, Any]) -> int:
    """Return the width of the residual stream."""
    return _size(config, "hidden_size", "n_embd", "dim", "d_model")


def _heads(config: dict[str, Any]) -> int:
    """Return the number of query heads."""
    return _size(config, "num_attention_heads", "n_head", "n_heads", "encoder_attention_heads")


def _key_heads(config: dict[str, Any]) -> int:
    """Return the number of heads in the KV cache."""
    if config.get("kv_lora_rank"):  # All the heads of latent attention share one compressed cache.
        return 1
    return _size(config, "num_key_value_heads", default=_heads(config))


def _layer(config: dict[str, Any], number: int) -> Layer:
    """Describe the layer at a depth, counted from 0. Its token mixer and its MLP each give some fields."""
    kind = _kind(config, number)
    if kind == "linear_attention" and "linear_num_value_heads" in config:
        mixer = _delta_net(config)
    elif kind == "conv":
        mixer = _short_convolution(config)
    elif kind in ("mamba", "linear_attention"):
        mixer = _mamba(config)
    elif config.get("kv_lora_rank"):
        mixer = _latent_attention(config)
    else:
        mixer = _attention(config, sliding=kind == "sliding_attention")

    mlp = _mlp(config, number)
    matrices = mixer.pop("matrices") | mlp.pop("matrices")
    return Layer(matrices, **mixer, **mlp)


def _kind(config: dict[str, Any], number: int) -> str:
    """Return a layer's type as `layer_types` would name it. Older configs give it in other ways."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if kinds:
        return kinds[number % len(kinds)]

    if config.get("full_attn_idxs") is not None:  # LFM2
        return "full_attention" if number in config["full_attn_idxs"] else "conv"

    if config.get("full_attention_interval"):  # Qwen3-Next
        is_full = (number + 1) % config["full_attention_interval"] == 0
        return "full_attention" if is_full else "linear_attention"

    if config.get("sliding_window") and config.get("use_sliding_window", True):
        family = config.get("model_type", "")
        period = config.get("sliding_window_pattern") or FULL_ATTENTION_EVERY.get(family)
        is_full = isinstance(period, int) and (number + 1) % period == 0
        return "full_attention" if is_full else "sliding_attention"
    return "full_attention"


def _is_on_tree(config: dict[str, Any], number: int) -> bool:
    """Tell whether the token tree serves a layer: attention, a gated delta net or a short convolution."""
    # Configs mark Mamba layers in too many ways to follow, but each gives their sizes.
    has_mamba = any(key.startswith(("mamba_", "ssm_")) for key in config)
    if has_mamba or config.get("attention_chunk_size"):
        return False
    kind = _kind(config, number)
    if kind == "linear_attention":
        return "linear_num_value_heads" in config
    return kind in ("full_attention", "sliding_attention", "conv")


def _attention(config: dict[str, Any], *, sliding: bool) -> dict[str, Any]:
    """Describe attention with grouped queries."""
    width = _width(config)
    heads = _heads(config)
    head_dim = _size(config, "head_dim", default=width // heads)
    queries = heads * head_dim
    keys = _size(config, "num_key_value_heads", default=heads) * head_dim
    gates = queries if config.get("model_type") in GATED_ATTENTION_FAMILIES else 0
    return {
        "matrices": {
            "q_proj": (width, queries + gates),
            "k_proj": (width, keys),
            "v_proj": (width, keys),
            "o_proj": (queries, width),
        },
        "query_width": queries,
        "key_width": keys,
        "cached": 2 * keys,
        "window": config.get("sliding_window") if sliding else None,
    }


def _latent_attention(config: dict[str, Any]) -> dict[str, Any]:
    """Describe DeepSeek's attention, whose cache holds keys and values compressed."""
    width = _width(config)
    heads = _heads(config)
    latent = _size(config, "kv_lora_rank")
    rope_dim = _size(config, "qk_rope_head_dim")
    nope_dim = _size(config, "qk_nope_head_dim")
    value_dim = _size(config, "v_head_dim")
    queries = heads * (nope_dim + rope_dim)

    matrices = {
        "kv_a_proj_with_mqa": (width, latent + rope_dim),
        "kv_b_proj": (latent, heads * (nope_dim + value_dim)),
        "o_proj": (heads * value_dim, width),
    }
    query_rank = _size(config, "q_lora_rank", default=0)
    if query_rank:
        matrices |= {"q_a_proj": (width, query_rank), "q_b_proj": (query_rank, queries)}
    else:
        matrices |= {"q_proj": (width, queries)}
    return {"matrices": matrices, "query_width": queries, "key_width": queries, "cached": latent + rope_dim}


def _delta_net(config: dict[str, Any]) -> dict[str, Any]:
    """Describe the gated delta rule of Qwen3-Next and Qwen3.5."""
    width = _width(config)
    value_heads = _size(config, "linear_num_value_heads")
    key_head_dim = _size(config, "linear_key_head_dim")
    keys = _size(config, "linear_num_key_heads") * key_head_dim
    values = value_heads * _size(config, "linear_value_head_dim")
    matrices = {
        "in_proj_qkv": (width, 2 * keys + values),
        "in_proj_z": (width, values),
        "in_proj_a": (width, value_heads),
        "in_proj_b": (width, value_heads),
        "out_proj": (values, width),
    }
    return {
        "matrices": matrices,
        "recurrent_width": values,
        "recurrent_heads": value_heads,
        "state": values * key_head_dim,
    }


def _short_convolution(config: dict[str, Any]) -> dict[str, Any]:
    """Describe LFM2's gated convolution."""
    width = _width(config)
    matrices = {"in_proj": (width, 3 * width), "out_proj": (width, width)}
    kernel_size = _size(config, "conv_L_cache", default=3)
    return {"matrices": matrices, "recurrent_width": width, "state": width * kernel_size}


def _mamba(config: dict[str, Any]) -> dict[str, Any]:
    """Describe a Mamba layer by its two large projections."""
    width = _width(config)
    inner = width * _size(config, "mamba_expand", "expand", default=2)
    state = _size(config, "mamba_d_state", "ssm_state_size", "state_size", default=128)
    matrices = {"in_proj": (width, 2 * inner + 2 * state), "out_proj": (inner, width)}
    return {"matrices": matrices, "recurrent_width": inner, "state": inner * state}


def _mlp(config: dict[str, Any], number: int) -> dict[str, Any]:
    """Describe a layer's MLP, or its experts and the MLP that they share."""
    width = _width(config)
    experts = _size(config, "num_experts", "num_local_experts", "n_routed_experts", default=0)

    routed = {}
    if experts and not _stays_dense(config, number):
        expert_width = _size(config, "moe_intermediate_size", "intermediate_size")
        active = _size(config, "num_experts_per_tok", "experts_per_token", default=1)
        routed = {"experts": experts, "active_experts": active, "expert_width": expert_width}
        shared = expert_width * _size(config, "n_shared_experts", default=0)
        inner = _size(config, "shared_expert_intermediate_size", "shared_intermediate_size", default=shared)
    else:
        inner = _dense_width(config)

    matrices = {}
    if inner:  # It is 0 where the experts have no shared MLP beside them.
        matrices["up_proj"] = (width, inner)
        matrices["down_proj"] = (inner, width)
        if config.get("model_type") not in UNGATED_FAMILIES:
            matrices["gate_proj"] = (width, inner)
    return {"matrices": matrices, "mlp_width": inner} | routed


def _stays_dense(config: dict[str, Any], number: int) -> bool:
    """Tell whether a layer of a mixture of experts has a plain MLP in place of experts."""
    if number < _size(config, "first_k_dense_replace", "num_dense_layers", default=0):
        return True
    if number in (config.get("mlp_only_layers") or []):
        return True
    return (number + 1) % _size(config, "decoder_sparse_step", default=1) != 0


def _dense_width(config: dict[str, Any]) -> int:
    """Return the inner width of a plain MLP."""
    keys = ("block_ff_dim", "n_inner", "intermediate_size", "hidden_dim", "ffn_dim")
    inner = _size(config, *keys, default=4 * _width(config))
    if config.get("block_auto_adjust_ff_dim"):  # LFM2 gives the width that an MLP without a gate would have.
        multiplier = config.get("block_ffn_dim_multiplier") or 1
        multiple_of = _size(config, "block_multiple_of", default=256)
        gated = int(2 * inner // 3 * multiplier)
        return math.ceil(gated / multiple_of) * multiple_of
    return inner
