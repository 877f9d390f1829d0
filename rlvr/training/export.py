"""Write the trained model as a folder that stands alone, and check that it is the model that was trained.

Both checks are cheap at any size. An adapter's merge is probed on a few tokens, while the model is in memory
anyway. Then the folder is opened as a loader would open it, and only the first row of each weight is read.
"""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlvr.errors import RunError, first_line
from rlvr.models.deferred import DeferredWeights
from rlvr.models.loading import copy_processor, load_model, load_scalar_model, stored_dtype, untied_state
from rlvr.models.probe import own_logits, probe_tokens
from rlvr.models.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

PROBE_TOKENS = 8
MERGE_TOLERANCE = 1e-3
"""How far a merge may move the probe's logits, relative to their size. Rounding in fp32 is far below it."""
FIRST_ROW = slice(0, 1)
ADVICE = "The last checkpoint has the trained weights. Please report this, with the model's name."


def first_rows(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy what `complete_export` compares of each weight."""
    return {name: tensor.detach()[FIRST_ROW].clone() for name, tensor in state.items() if tensor.ndim}


def complete_export(
    folder: Path,
    base: Path,
    dtype: torch.dtype,
    rows: Mapping[str, Tensor],
    *,
    scalar: bool,
    images: bool = False,
) -> None:
    """Turn a folder of saved weights into a model that stands alone.

    Args:
        folder: Where the trained weights have been saved.
        base: The model that training started from. Its tokenizer and generation config are copied.
        dtype: The type of the exported weights.
        rows: The `first_rows` of the weights that were saved.
        scalar: Whether the model has a scalar head. It then gets no generation config.
        images: Whether it has its vision tower.
    """
    _declare_dtype(folder / "config.json", dtype)

    load_tokenizer(base).save_pretrained(folder)
    copy_processor(base, folder)

    # What was saved is the blank generation config that `load_model` gives a model.
    (folder / "generation_config.json").unlink(missing_ok=True)
    if not scalar and (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", folder / "generation_config.json")

    _check_folder(folder, dtype, rows, scalar=scalar, images=images)


def merge_adapter(
    folder: Path, base: Path, dtype: torch.dtype, *, scalar: bool, images: bool = False
) -> dict[str, Tensor]:
    """Move an adapter's files to `adapter/`, and write the merged model in their place.

    Returns:
        The `first_rows` of the merged model.
    """
    import peft

    files = list(folder.iterdir())
    adapter = folder / "adapter"
    adapter.mkdir()
    for file in files:
        file.rename(adapter / file.name)

    # The sum is taken in fp32, so that the result is rounded only once.
    load = load_scalar_model if scalar else partial(load_model, images=images)
    model = load(base, torch.float32)
    adapted: Any = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    trained_logits = _probe(model)  # peft has put the adapter into the model's own layers.
    _untie_adapted_weights(model)
    merged = adapted.merge_and_unload()
    _check_merge(merged, trained_logits)

    for name, tensor in [*merged.named_parameters(), *merged.named_buffers()]:
        tensor.data = tensor.data.to(stored_dtype(merged, name, tensor, dtype))
    merged.save_pretrained(folder)
    return first_rows(untied_state(merged))


def _untie_adapted_weights(model: Any) -> None:
    """Give each adapted layer a weight of its own, or its adapter would be merged into the other's too."""
    from peft.tuners.lora import LoraLayer

    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    adapted: list[Any] = [each.get_base_layer() for each in model.modules() if isinstance(each, LoraLayer)]
    for layer in adapted:
        if uses[getattr(layer, "weight", None)] > 1:
            uses[layer.weight] -= 1
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
            # Loaders go by the config, and would tie the two again.
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False


def _probe(model: Any) -> Tensor | None:
    """Return a model's logits on a few tokens, or None if it cannot be probed on a CPU."""
    if getattr(model.config, "rescale_every", 0):  # RWKV's forward pass changes its weights.
        return None
    (tokens,) = probe_tokens(model, PROBE_TOKENS)
    try:
        with torch.no_grad():
            return own_logits(model, tokens)
    except Exception as error:  # Some families' kernels run only on a GPU.
        log.warning(f"The adapter is merged without a check of its logits ({first_line(error)}).")
        return None


def _check_merge(merged: Any, trained_logits: Tensor | None) -> None:
    """Refuse a merged model that does not give the logits of the base with its adapter."""
    if trained_logits is None:
        return
    merged_logits = _probe(merged)
    if merged_logits is None:
        return

    size = trained_logits.norm().clamp(min=1)  # A scalar head's one output may be near 0.
    error = ((merged_logits - trained_logits).norm() / size).item()
    if not error <= MERGE_TOLERANCE:  # NaN fails too.
        raise RunError(
            f"final/ was not written: merging the adapter changes the logits by {error:.2%}. {ADVICE}"
        )


def _check_folder(
    folder: Path, dtype: torch.dtype, rows: Mapping[str, Tensor], *, scalar: bool, images: bool
) -> None:
    """Refuse a folder from which transformers would load other weights than those that were saved."""
    deferred = DeferredWeights()
    load = load_scalar_model if scalar else partial(load_model, images=images)
    model = load(folder, dtype, deferred)

    for name, weight in model.named_parameters(remove_duplicate=False):
        if name not in rows:  # It is tied to one that is.
            continue
        if weight in deferred.unread:
            loaded = deferred.read(weight, torch.device("cpu"), FIRST_ROW)
        else:
            loaded = weight[FIRST_ROW]
        if not torch.equal(loaded, rows[name].to(loaded.dtype)):
            raise RunError(f"final/ was not written: its {name} would not load as it was trained. {ADVICE}")


def _declare_dtype(config_file: Path, dtype: torch.dtype) -> None:
    """Write the saved weights' type into config.json, since loaders go by it.

    transformers writes the type of the model in memory, which may be fp32 while the export is bf16.
    """
    dtype_name = str(dtype).removeprefix("torch.")

    def corrected(section: dict[str, Any]) -> dict[str, Any]:
        if "dtype" in section:
            section["dtype"] = dtype_name
        return section

    # The hook sees every nested section, and a multimodal model has a type in each.
    config = json.loads(config_file.read_text(), object_hook=corrected)
    config_file.write_text(json.dumps(config, indent=2) + "\n")
