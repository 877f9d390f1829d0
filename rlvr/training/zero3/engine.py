"""Put a model under a DeepSpeed engine, in the units in which FSDP2 would gather it.

Left to itself, ZeRO-3 gathers each module's weights whenever the module is called, and needs every rank to
make the same calls. Ours do not: a rank calls the head once for each chunk of its own tokens. So DeepSpeed is
shown only the decoder layers, each as a leaf, and one root that owns all other weights.
"""

import logging
import os
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from rlvr.errors import RunError, first_line
from rlvr.models.hardware import Hardware
from rlvr.models.loading import decoder_layers
from rlvr.training.config import TrainConfig
from rlvr.training.scorer import Scorer

BUCKET_ELEMENTS = 2**27
"""Gradients are reduced, and the optimizer steps, in pieces of about so many numbers."""


@cache
def import_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed for this rank's device, and have it use the process group that exists."""
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    try:
        import deepspeed
    except ImportError as error:
        raise RunError(
            f"train.backend=deepspeed, but the trainer cannot import it ({first_line(error)}). "
            "Run `uv sync --extra deepspeed` in its environment."
        ) from error

    deepspeed.logger.setLevel(logging.ERROR)  # It warns of autocast, which `Units` turns on again.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # None of its C++ kernels is used. It would look for compilers, and on a CPU build one at once.
    deepspeed.ops.__compatible_ops__ = {}  # pyright: ignore[reportAttributeAccessIssue] - a module takes any name
    deepspeed.init_distributed()
    return deepspeed


class Units(nn.Module):
    """What DeepSpeed sees of a scorer. It has the same weights, but no modules besides the layers."""

    def __init__(self, scorer: Scorer, hardware: Hardware) -> None:
        super().__init__()
        self.layers = nn.ModuleList(decoder_layers(scorer.model))
        in_layers = set(self.layers.parameters())
        outer = [weight for weight in scorer.parameters() if weight not in in_layers]
        for number, weight in enumerate(outer):
            self.register_parameter(f"outer_{number}", weight)

        self._score = scorer.forward
        self._autocast = hardware.autocast

    def forward(self, **arguments: Any) -> Tensor:
        """Run the scorer. The engine has turned autocast off, but both back ends must compute alike."""
        with self._autocast():
            return self._score(**arguments)


def partition(module: nn.Module, hardware: Hardware) -> None:
    """Leave this rank only its range of each of a module's weights. They must be whole on every rank."""
    import_deepspeed(hardware.device).zero.Init(module=module, dtype=torch.float32)


def start_engine(
    scorer: Scorer, train: TrainConfig, hardware: Hardware, optimizer: torch.optim.Optimizer | None
) -> Any:
    """Make the engine of a partitioned scorer, through which every later call of the scorer goes.

    Args:
        scorer: The model.
        train: The `train` section.
        hardware: This rank's device, and the type to compute in.
        optimizer: AdamW on the trained weights, or None for a frozen model.
    """
    deepspeed = import_deepspeed(hardware.device)
    units = Units(scorer, hardware)
    for layer in units.layers:
        deepspeed.utils.set_z3_leaf_module(layer, True)
        layer.register_forward_pre_hook(_with_differentiable_input, with_kwargs=True)

    settings = _settings(units, train, hardware, trains=optimizer is not None)
    engine, *_ = deepspeed.initialize(model=units, optimizer=optimizer, config=settings)

    def forward(samples: Any, **options: Any) -> Tensor:
        return engine(samples=samples, **options)  # DeepSpeed would search positional arguments for tensors.

    scorer.forward = forward
    return engine


def _with_differentiable_input(_: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
    """Give a layer its hidden states by position, and make them need a gradient, as under LoRA they may not.

    Their gradient is how DeepSpeed knows that the layer's backward pass is over.
    """
    hidden, *others = arguments or [keywords.pop("hidden_states")]
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *others), keywords


def _settings(units: Units, train: TrainConfig, hardware: Hardware, *, trains: bool) -> dict[str, Any]:
    """Return what other programs keep in `ds_config.json`."""
    layer_sizes = [sum(vars(weight)["ds_numel"] for weight in layer.parameters()) for layer in units.layers]
    zero: dict[str, Any] = {
        "stage": 3,
        # As in FSDP2, one layer is gathered ahead, and none is kept for later.
        "stage3_prefetch_bucket_size": min(layer_sizes, default=0),
        "stage3_max_live_parameters": 2**62,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "sub_group_size": BUCKET_ELEMENTS,
        "contiguous_gradients": False,  # That is one more copy, in a buffer that would stay on the GPU.
    }
    if trains and train.cpu_offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": hardware.device.type == "cuda"}

    return {
        "zero_optimization": zero,
        "bf16": {"enabled": hardware.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        "communication_data_type": "fp32",
        "gradient_clipping": train.max_grad_norm or 0.0,
        # The `Updater` says when to step, after however many micro-batches, and has weighted their losses.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "timers": {"throughput": {"enabled": False}},  # They would wait for the GPU in every micro-batch.
        # torch's fused AdamW runs on the host too, and unlike DeepSpeed's it needs no compiler there.
        "zero_force_ds_cpu_optimizer": False,
    }
