"""Load a causal model, adapt it with LoRA, and write it out again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from rlvr.errors import RunError, first_line
from rlvr.training.config import LoraConfig

ADAPTER_CONFIG = "adapter_config.json"

transformers_logging.disable_progress_bar()


def load_model(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    """Load a model on the CPU, and refuse a folder that lacks some of its weights."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            generation_config=GenerationConfig(),  # Never used, and some published ones cannot be saved.
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise RunError(
            f"transformers cannot load {folder} as a causal model ({first_line(error)[:200]}). "
            "Download it again, or choose another model.name."
        ) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise RunError(f"{folder} lacks weights such as {missing[0]}. Give a whole causal language model.")
    return model


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the repeated blocks, which are the units of sharding and of gradient checkpointing."""
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def add_lora(model: Any, config: LoraConfig) -> Any:
    """Freeze a model and add fp32 adapters in place. Return peft's wrapper, which can save them."""
    import peft

    lora = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha, target_modules=config.modules or "all-linear"
    )
    try:
        return peft.get_peft_model(model, lora)
    except ValueError as error:
        raise RunError(f"train.lora.modules does not fit this model ({first_line(error)}).") from error


@contextmanager
def lora_off(model: nn.Module) -> Iterator[None]:
    """Make a model compute as its base does. peft's own switch freezes weights, which FSDP2 cannot follow."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def untied_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with each tied weight under its first name only."""
    names = dict(model.named_parameters(remove_duplicate=False)).keys()
    repeats = names - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}


def complete_export(folder: Path, base: Path) -> None:
    """Turn published weights into a model folder that stands alone. An adapter is merged, and kept too."""
    if (folder / ADAPTER_CONFIG).exists():
        import peft

        files, adapter = list(folder.iterdir()), folder / "adapter"
        adapter.mkdir()
        for file in files:
            file.rename(adapter / file.name)
        model: Any = peft.PeftModel.from_pretrained(
            load_model(base, torch.float32), adapter, torch_device="cpu"
        )
        model.merge_and_unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", folder / "generation_config.json")
