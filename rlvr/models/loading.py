"""Load a model, adapt it with LoRA, and write it out again."""

import json
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import logging as transformers_logging

from rlvr.errors import RunError, first_line
from rlvr.models.config import LoraConfig
from rlvr.models.deferred import DeferredWeights
from rlvr.models.hardware import is_out_of_memory

ADAPTER_CONFIG = "adapter_config.json"
_LOADING = threading.Lock()

transformers_logging.disable_progress_bar()


def load_model(
    folder: Path, dtype: torch.dtype, deferred: DeferredWeights | None = None, **options: Any
) -> Any:
    """Load a causal model on the CPU, and refuse a folder that lacks some of its weights.

    With `deferred`, the weights stay on the disk, and are read through that.
    """
    # It is not used, and some published ones cannot be saved.
    options["generation_config"] = GenerationConfig()
    model, missing = _load(AutoModelForCausalLM, "causal model", folder, dtype, deferred, **options)
    if missing:
        raise RunError(f"{folder} lacks weights such as {missing[0]}. Give a whole causal language model.")
    return model


def load_classifier(folder: Path, dtype: torch.dtype) -> Any:
    """Load a trained sequence classifier."""
    model, missing = _load(AutoModelForSequenceClassification, "classifier", folder, dtype)
    if missing:
        raise RunError(f"{folder} lacks weights such as {missing[0]}. Give a trained reward model.")
    return model


def load_scalar_model(folder: Path, dtype: torch.dtype, deferred: DeferredWeights | None = None) -> Any:
    """Load a reward model, or make one of a causal model, with a head that starts at 0."""
    model, missing = _load(
        AutoModelForSequenceClassification, "classifier", folder, dtype, deferred, num_labels=1
    )
    if set(missing) - {"score.weight"} or not isinstance(getattr(model, "score", None), nn.Linear):
        raise RunError(
            f"{folder} cannot score each token. Give a causal model, or a reward model made of one."
        )
    if missing:
        nn.init.zeros_(model.score.weight)
    return model


def _load(
    kind: Any,
    name: str,
    folder: Path,
    dtype: torch.dtype,
    deferred: DeferredWeights | None = None,
    **options: Any,
) -> tuple[Any, list[str]]:
    """Return a model and the weights that its folder lacks, which transformers then need not report."""
    try:
        with _alone_and_quiet(), deferred.intercepting() if deferred else nullcontext():
            model, report = kind.from_pretrained(
                folder, dtype=dtype, output_loading_info=True, trust_remote_code=False, **options
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise RunError(
            f"transformers cannot load {folder} as a {name} ({first_line(error)[:200]}). "
            "Download it again, or choose another model."
        ) from error
    if deferred:
        deferred.finish(model)
    return model, sorted(report["missing_keys"])


@contextmanager
def _alone_and_quiet() -> Iterator[None]:
    """Load one model at a time: transformers patches globals meanwhile."""
    with _LOADING:
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()
        try:
            yield
        finally:
            transformers_logging.set_verbosity(verbosity)


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the repeated blocks, which are the units of sharding and of gradient checkpointing."""
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def add_lora(model: Any, config: LoraConfig, *, scalar: bool = False) -> Any:
    """Freeze all but a scalar head, and add fp32 adapters in place. Return peft's wrapper."""
    import peft

    lora = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=config.modules or "all-linear",
        task_type="SEQ_CLS" if scalar else None,
    )
    try:
        adapted = peft.get_peft_model(model, lora)
    except ValueError as error:
        raise RunError(f"train.lora.modules does not fit this model ({first_line(error)}).") from error
    for weight in model.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    return adapted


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


def stored_dtype(model: Any, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the type of a tensor in a copy of the model in `dtype`, as transformers would load it.

    A few stay in fp32. Rounded to bf16, a router's biases would choose other experts.
    """
    if not tensor.is_floating_point():
        return tensor.dtype
    exact = any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ())
    return torch.float32 if exact else dtype


def copy_processor(base: Path, folder: Path) -> None:
    """Copy the processor's settings. vLLM wants them beside a model that can see, even to serve only text."""
    for file in base.glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)


def complete_export(folder: Path, base: Path, dtype: torch.dtype, *, scalar: bool) -> None:
    """Turn saved weights into a model folder that stands alone. An adapter is merged, and kept too."""
    if (folder / ADAPTER_CONFIG).exists():
        _merge_adapter(folder, base, dtype, scalar=scalar)
    _declare_dtype(folder / "config.json", dtype)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    copy_processor(base, folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if not scalar and (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", folder / "generation_config.json")


def _merge_adapter(folder: Path, base: Path, dtype: torch.dtype, *, scalar: bool) -> None:
    """Move an adapter's files to `adapter/`, and write the merged model in their place."""
    import peft

    files = list(folder.iterdir())
    adapter = folder / "adapter"
    adapter.mkdir()
    for file in files:
        file.rename(adapter / file.name)
    # The sum is taken in fp32, so that the result is rounded only once.
    model = (load_scalar_model if scalar else load_model)(base, torch.float32)
    adapted: Any = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    merged = adapted.merge_and_unload()
    for name, tensor in [*merged.named_parameters(), *merged.named_buffers()]:
        tensor.data = tensor.data.to(stored_dtype(merged, name, tensor, dtype))
    merged.save_pretrained(folder)


def _declare_dtype(config_file: Path, dtype: torch.dtype) -> None:
    """Name the saved weights' type, which loaders go by. transformers names that of the live model."""

    def corrected(section: dict[str, Any]) -> dict[str, Any]:
        # A model made of several has a section for each.
        return section | {"dtype": str(dtype).removeprefix("torch.")} if "dtype" in section else section

    config = json.loads(config_file.read_text(), object_hook=corrected)
    config_file.write_text(json.dumps(config, indent=2) + "\n")
