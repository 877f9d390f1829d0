"""Build a model with `from_pretrained`, and leave its weights on the disk until they are asked for.

transformers does all that it usually does: it finds the files, reports missing and misshapen weights, ties
weights and computes buffers. Only its step that reads the files is run on the meta device instead.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlvr.models.stored_weights import ALL, StoredWeights

COMPARED_ROWS = 4096


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """Return a tensor of the same shape and type that takes no memory, and spoils whatever uses it.

    Unlike a meta tensor it is on a real device, so peft gives the adapters beside it real values.
    """
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


class DeferredWeights:
    """Give this to `load_model` or `load_scalar_model`. The `unread` weights are then placeholders."""

    def __init__(self) -> None:
        self.unread: dict[nn.Parameter, str] = {}
        """Each with its name in the checkpoint's own model. It stays empty if the model had to load whole."""
        self.why_whole = ""
        self._stored: StoredWeights

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Defer the weights of the one model that this thread loads inside the block."""
        original = PreTrainedModel._load_pretrained_model
        thread = threading.get_ident()

        def load(model: Any, state_dict: Any, files: list[str], config: Any, *others: Any) -> Any:
            if threading.get_ident() != thread:  # A user's reward may be loading a model of its own.
                return original(model, state_dict, files, config, *others)
            self.why_whole = _why_whole(model, files, config)
            if self.why_whole:
                return original(model, state_dict, files, config, *others)
            self._stored = StoredWeights(model, [Path(file) for file in files], config.weight_mapping or [])
            shapes = {tensor.key: tensor.meta() for tensor in self._stored.tensors}
            report, offloaded = original(
                model, shapes, None, replace(config, device_map={"": "meta"}), *others
            )
            if not report.mismatched_keys and not report.conversion_errors:  # Or transformers raises next.
                self._settle(model, report)
            model._kernels_device = "cpu"  # transformers chooses kernels by device, and refuses "meta".
            return report, offloaded

        with mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load)):
            yield

    def finish(self, model: nn.Module) -> None:
        """Turn the loaded model's meta weights into placeholders."""
        vars(model).pop("_kernels_device", None)
        kept = set(model.parameters())  # Of two tied weights, one is gone.
        self.unread = {weight: name for weight, name in self.unread.items() if weight in kept}
        for weight in self.unread:
            blank = placeholder(weight, torch.device("cpu"))
            torch.utils.swap_tensors(weight, nn.Parameter(blank, weight.requires_grad))

    def read(self, weight: nn.Parameter, device: torch.device, rows: slice = ALL) -> Tensor:
        """Return consecutive rows of a weight. They are widened on the device, not on the host."""
        return self._stored.read(self.unread[weight], rows).to(device).to(weight.dtype).contiguous()

    def _settle(self, model: Any, report: Any) -> None:
        """Note the weights to read later, and read now the little that transformers and peft look at."""
        self._decide_ties(model, report)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in report.missing_keys:
                continue
            is_scalar_head = name.startswith("score.")  # peft makes a copy of it.
            if isinstance(tensor, nn.Parameter) and not is_scalar_head:
                self.unread[tensor] = name
                continue
            values: Any = self._stored.read(name).to(tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            values._is_hf_initialized = True  # Or transformers would draw it anew.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, values)

    def _decide_ties(self, model: Any, report: Any) -> None:
        """Tie two weights that are both stored, as in Qwen3, only if they agree. So does transformers."""
        for target, source in list(model.all_tied_weights_keys.items()):
            if target not in self._stored or source not in self._stored:
                continue
            like = model.get_parameter_or_buffer(source)
            if self._are_equal(target, source, like):
                report.missing_keys.add(target)  # A missing weight is tied without a look at its values.
            else:
                del model.all_tied_weights_keys[target]

    def _are_equal(self, first: str, second: str, like: Tensor) -> bool:
        """Compare two stored weights, a few rows at a time."""
        for start in range(0, len(like), COMPARED_ROWS):
            rows = slice(start, start + COMPARED_ROWS)
            if not torch.equal(*(self._stored.read(name, rows).to(like.dtype) for name in (first, second))):
                return False
        return True


def _why_whole(model: Any, files: list[str] | None, config: Any) -> str:
    """Say why a model's weights cannot be read in parts, if they cannot."""
    if config.hf_quantizer is not None:
        return "it is quantized"
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return "its weights are not in safetensors files"
    if getattr(model.config, "rescale_every", 0):  # RWKV
        return "its first forward pass changes its weights"
    return ""
