"""Build a model with `from_pretrained`, and leave its weights on the disk until they are asked for.

transformers does all that it usually does: it finds the files, reports missing and misshapen weights, ties
weights and computes buffers. Only its step that reads the files is run on the meta device instead. Each rank
can then read just its own shard, and none ever holds the whole model.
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
"""How many rows of two stored weights are in memory at a time while they are compared."""


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """Return a tensor of the same shape and type that takes no memory. It is NaN, so that any use shows.

    Unlike a meta tensor it is on a real device, so peft gives the adapters beside it real values.
    """
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


class DeferredWeights:
    """The weights of a model that are still on the disk, and the means to read any rows of them.

    Pass an instance to `load_model` or `load_scalar_model`. The model then has placeholders for the
    weights in `unread`, and `read` gives their values.
    """

    def __init__(self) -> None:
        self.unread: dict[nn.Parameter, str] = {}
        """Each deferred weight, with the name that it had when the model was loaded, before any LoRA."""
        self.why_whole = ""
        """Why the model had to be loaded whole, if it had. `unread` is then empty."""
        self._stored: StoredWeights

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Defer the weights of the one model that this thread loads inside the block."""
        original = PreTrainedModel._load_pretrained_model
        own_thread = threading.get_ident()

        def load(model: Any, state_dict: Any, files: list[str], config: Any, *others: Any) -> Any:
            if threading.get_ident() != own_thread:  # A user's reward may be loading a model of its own.
                return original(model, state_dict, files, config, *others)

            self.why_whole = _why_whole(model, files, config)
            if self.why_whole:
                return original(model, state_dict, files, config, *others)

            self._stored = StoredWeights(model, [Path(file) for file in files], config.weight_mapping or [])
            meta_state_dict = {tensor.key: tensor.meta() for tensor in self._stored.tensors}
            meta_config = replace(config, device_map={"": "meta"})
            report, offloaded = original(model, meta_state_dict, None, meta_config, *others)

            if not report.mismatched_keys and not report.conversion_errors:  # Or transformers raises next.
                self._decide_ties(model, report)
                self._defer_or_read(model, report)
            model._kernels_device = "cpu"  # transformers chooses kernels by device, and refuses "meta".
            return report, offloaded

        with mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load)):
            yield

    def finish(self, model: nn.Module) -> None:
        """Turn the meta weights of a model that `from_pretrained` has returned into placeholders."""
        vars(model).pop("_kernels_device", None)

        kept = set(model.parameters())  # Of two tied weights, one is gone.
        self.unread = {weight: name for weight, name in self.unread.items() if weight in kept}
        for weight in self.unread:
            blank = placeholder(weight, torch.device("cpu"))
            torch.utils.swap_tensors(weight, nn.Parameter(blank, weight.requires_grad))

    def read(self, weight: nn.Parameter, device: torch.device, rows: slice = ALL) -> Tensor:
        """Read consecutive rows of a deferred weight from the disk.

        Args:
            weight: One of `unread`.
            device: Where to put the rows.
            rows: A slice of the weight's first dimension.

        Returns:
            A tensor [rows, *weight.shape[1:]] of the weight's type.
        """
        stored = self._stored.read(self.unread[weight], rows)
        # Moved first, bf16 rows are cast to fp32 on the device, and the host never holds the larger copy.
        return stored.to(device).to(weight.dtype).contiguous()

    def _defer_or_read(self, model: Any, report: Any) -> None:
        """Note the weights to read later. Read the buffers and a scalar head now, since loading uses them."""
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
            values._is_hf_initialized = True  # Or transformers would initialize it at random.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, values)

    def _decide_ties(self, model: Any, report: Any) -> None:
        """Keep two weights tied that are both stored, as in Qwen3, only if they are equal.

        transformers does the same, but could not compare meta tensors.
        """
        for target, source in list(model.all_tied_weights_keys.items()):
            if target not in self._stored or source not in self._stored:
                continue
            like = model.get_parameter_or_buffer(source)
            if self._are_equal(target, source, like):
                report.missing_keys.add(target)  # A missing weight is tied without a look at its values.
            else:
                del model.all_tied_weights_keys[target]

    def _are_equal(self, first: str, second: str, like: Tensor) -> bool:
        """Tell whether two stored weights are equal once they have the type of `like`."""
        for start in range(0, len(like), COMPARED_ROWS):
            rows = slice(start, start + COMPARED_ROWS)
            first_rows = self._stored.read(first, rows).to(like.dtype)
            second_rows = self._stored.read(second, rows).to(like.dtype)
            if not torch.equal(first_rows, second_rows):
                return False
        return True


def _why_whole(model: Any, files: list[str] | None, config: Any) -> str:
    """Say why a model's weights cannot be read in parts, or return an empty string if they can."""
    if config.hf_quantizer is not None:
        return "it is quantized"
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return "its weights are not in safetensors files"
    if getattr(model.config, "rescale_every", 0):  # RWKV
        return "its first forward pass changes its weights"
    return ""
