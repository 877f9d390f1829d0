"""Load a model with transformers, and adapt it with LoRA.

A folder that lacks some of a model's weights is refused, where transformers would fill them in at random.
"""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import accelerate.utils.other
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
)
from transformers.utils import logging as transformers_logging

from rlvr.errors import RunError, first_line
from rlvr.models.config import LoraConfig
from rlvr.models.deferred import DeferredWeights
from rlvr.models.hardware import is_out_of_memory

ADAPTER_CONFIG = "adapter_config.json"
_LOADING = threading.Lock()
"""One model is loaded at a time, because transformers patches globals while it loads."""

transformers_logging.disable_progress_bar()
# `save_pretrained` would import DeepSpeed wherever it is installed, only to see if the model is one of its
# engines. None is, and the import takes time, prints a warning and changes the environment.
accelerate.utils.other.is_deepspeed_available = lambda: False


def load_model(
    folder: Path,
    dtype: torch.dtype,
    deferred: DeferredWeights | None = None,
    *,
    images: bool = False,
    **options: Any,
) -> Any:
    """Load a causal language model on the CPU.

    Args:
        folder: The model's files.
        dtype: The type of its weights.
        deferred: If given, the weights stay on the disk, and are read through this later.
        images: Whether to load it with its vision tower.
        **options: More arguments of `from_pretrained`.
    """
    # The model's own generation config is not used, and some published ones cannot be saved again.
    options["generation_config"] = GenerationConfig()
    auto_class = AutoModelForImageTextToText if images else AutoModelForCausalLM
    model, missing = _load(auto_class, "causal model", folder, dtype, deferred, **options)
    if missing:
        raise RunError(f"{folder} lacks weights such as {missing[0]}. Give a whole causal language model.")

    if images:
        # The tower's blocks must be no `decoder_layers`, which every rank has to call equally often.
        in_decoder = {type(module).__name__ for module in model.get_decoder().modules()}
        model._no_split_modules = in_decoder.intersection(model._no_split_modules)
    return model


def load_vision_critic(folder: Path, dtype: torch.dtype, deferred: DeferredWeights) -> Any:
    """Load a vision-language model, with a scalar head of zeros in place of its own.

    transformers has no sequence classifier for most of these families.
    """
    model = load_model(folder, dtype, deferred, images=True)
    model.score = nn.Linear(model.lm_head.in_features, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.score.weight)

    if model.lm_head.weight is not model.get_input_embeddings().weight:
        deferred.unread.pop(model.lm_head.weight, None)
    del model.lm_head
    return model


def load_classifier(folder: Path, dtype: torch.dtype) -> Any:
    """Load a trained sequence classifier on the CPU, with however many labels it has."""
    model, missing = _load(AutoModelForSequenceClassification, "classifier", folder, dtype)
    if missing:
        raise RunError(f"{folder} lacks weights such as {missing[0]}. Give a trained reward model.")
    return model


def load_scalar_model(folder: Path, dtype: torch.dtype, deferred: DeferredWeights | None = None) -> Any:
    """Load a model that gives one number for each token, as a critic or a reward model does.

    The folder may hold a reward model, or a causal model, which then gets a new head of zeros.
    """
    model, missing = _load(
        AutoModelForSequenceClassification, "classifier", folder, dtype, deferred, num_labels=1
    )
    lacks_more_than_the_head = any(name != "score.weight" for name in missing)
    has_linear_head = isinstance(getattr(model, "score", None), nn.Linear)
    if lacks_more_than_the_head or not has_linear_head:
        raise RunError(
            f"{folder} cannot score each token. Give a causal model, or a reward model made of one."
        )
    if missing:
        nn.init.zeros_(model.score.weight)
    return model


def _load(
    auto_class: Any,
    description: str,
    folder: Path,
    dtype: torch.dtype,
    deferred: DeferredWeights | None = None,
    **options: Any,
) -> tuple[Any, list[str]]:
    """Load a model with an auto class. Return it, and the names of the weights that its folder lacks."""
    deferring = deferred.intercepting() if deferred else nullcontext()
    try:
        with _LOADING, _quiet_transformers(), deferring:
            model, report = auto_class.from_pretrained(
                folder,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=False,
                # Or, once the model is on a GPU, `train()` would fetch kernels from the hub and swap them in.
                use_kernels=False,
                **options,
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise RunError(
            f"transformers cannot load {folder} as a {description} ({first_line(error)[:200]}). "
            "Download it again, or choose another model."
        ) from error

    if deferred:
        deferred.finish(model)
    return model, sorted(report["missing_keys"])


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silence transformers' warnings, such as its report of missing weights, which our callers judge."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the repeated blocks, which are the units of sharding and of gradient checkpointing."""
    layer_classes = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in layer_classes]


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """Return a vision-language model's tower and projector by name: all but its language model and head."""
    decoder = model.get_decoder()
    children = model.base_model.named_children()
    return {f"{model.base_model_prefix}.{name}": module for name, module in children if module is not decoder}


def freeze_tower(model: Any) -> None:
    """Freeze the tower and the projector. They then keep no activations, and get no optimizer state."""
    for module in tower_modules(model).values():
        module.requires_grad_(False)


def add_lora(model: Any, config: LoraConfig, *, scalar: bool = False, images: bool = False) -> Any:
    """Freeze a model's weights, and add fp32 LoRA adapters to it in place.

    Args:
        model: A transformers model.
        config: The `train.lora` section.
        scalar: Whether the model has a scalar head, which is then trained in full.
        images: Whether it was loaded with its vision tower. That gets no adapters, which vLLM would ignore.

    Returns:
        peft's wrapper around the model.
    """
    import peft

    in_tower = "|".join(rf"{re.escape(name)}\..*" for name in tower_modules(model)) if images else None
    lora = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=config.modules or "all-linear",
        exclude_modules=in_tower,
        task_type="SEQ_CLS" if scalar else None,
    )
    try:
        adapted = peft.get_peft_model(model, lora)
    except ValueError as error:
        raise RunError(f"train.lora.modules does not fit this model ({first_line(error)}).") from error

    # The frozen weights may be bf16. Trained ones must not be, or small updates would round away.
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted


@contextmanager
def lora_off(model: nn.Module) -> Iterator[None]:
    """Scale a model's adapters to 0 inside the block, so that it computes what its base model does.

    peft's own `disable_adapter` also freezes the adapters' weights, which FSDP2 cannot follow.
    """
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that are not frozen, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def untied_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the live tensors of the state dict, with each tied weight under its first name only."""
    all_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    first_names = {name for name, _ in model.named_parameters()}
    repeats = all_names - first_names
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in repeats}


def stored_dtype(model: Any, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the type of a tensor in a copy of the model in `dtype`, as transformers would load it.

    A few stay in fp32. Rounded to bf16, a router's biases would choose other experts.
    """
    if not tensor.is_floating_point():
        return tensor.dtype
    fp32_patterns = model._keep_in_fp32_modules_strict or ()
    if any(re.search(pattern, name) for pattern in fp32_patterns):
        return torch.float32
    return dtype


def copy_processor(base: Path, folder: Path) -> None:
    """Copy the processor's configs. vLLM needs them beside a vision model, even to serve only text."""
    configs = list(base.glob("*processor_config.json"))
    # SmolVLM's processor looks for its tokenizer there too, whichever vLLM is given.
    if configs and not (folder / "tokenizer_config.json").exists():
        configs += [*base.glob("tokenizer*.json"), *base.glob("special_tokens_map.json")]
    for file in configs:
        shutil.copyfile(file, folder / file.name)
