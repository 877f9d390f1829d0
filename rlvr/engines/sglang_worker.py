"""Load a version of the weights in each of SGLang's workers, which it calls schedulers.

SGLang's own update reads only a folder, and accepts one that lacks a tensor. The server then samples from a
mixture of versions, or after a sleep from garbage. Ours takes its place: it maps what `host_copy` has
checked, hands that to the model's own loader, and checks that no part of the model is left without a value.
"""

# SGLang is not in the environment that is type-checked.
# pyright: reportMissingImports=false

from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqOutput
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.model_executor.model_runner_components.weight_updater import (
    _unsupported_derived_weight_cache_error,
)
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import Tensor

from rlvr.engines.host_copy import Checked
from rlvr.engines.receiving import marking_refusals
from rlvr.training.weight_sync.reading import MismatchError

_complete_names: set[str] = set()
"""The tensor names of a checkpoint that is known to fill the whole model."""


def run_scheduler_process(*arguments: Any, **options: Any) -> None:
    """Run one of SGLang's workers, with our update in place of its own."""
    weight_updater.SchedulerWeightUpdaterManager.update_weights_from_disk = _update
    scheduler.run_scheduler_process(*arguments, **options)


def _update(updater: Any, request: Any) -> Any:
    """Load the version that a request describes. A failure is a reply, since SGLang ends on an error."""
    failure = ""
    try:
        with marking_refusals():
            tensors = Checked(**request.manifest["checked"]).read()
            _load(updater.tp_worker.model_runner, tensors, from_trainer=request.manifest["from_trainer"])
    except Exception as error:
        failure = str(error) or repr(error)

    # Only the first worker's reply is passed on.
    failures = [""] * torch.distributed.get_world_size(updater.tp_cpu_group)
    torch.distributed.all_gather_object(failures, failure, group=updater.tp_cpu_group)
    message = next(filter(None, failures), "")
    return UpdateWeightFromDiskReqOutput(success=not message, message=message, num_paused_requests=0)


def _load(runner: Any, tensors: Mapping[str, Tensor], *, from_trainer: bool) -> None:
    """Load all tensors through the model's own loader. The first time, check that they fill the model."""
    model = runner.model
    device = torch.device(runner.device)
    objection = _unsupported_derived_weight_cache_error(model)
    if objection:
        raise MismatchError(objection)

    # In the fallback, the server has started on such a version. So that also serves a model with padding,
    # which no tensor is meant to fill. A quantized model has scales that it computes for itself.
    in_fallback = from_trainer and runner.server_args.load_format != "dummy"
    quantized = runner.model_config.quantization is not None
    needs_check = tensors.keys() != _complete_names and not in_fallback and not quantized

    with torch.no_grad(), set_default_torch_dtype(runner.model_config.dtype):
        DefaultModelLoader.restore_weights_before_loading(model, device)
        # A fused parameter may get q without k. So fill the parameters with NaN, and see that none is left.
        marked = {}
        if needs_check:
            marked = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
        for parameter in marked.values():
            parameter.fill_(torch.nan)

        DefaultModelLoader.load_weights_only(model, iter(tensors.items()), device)
        for name, parameter in marked.items():
            if parameter.isnan().any():
                raise MismatchError(f"no tensor fills all of {name}")
        DefaultModelLoader.postprocess_weights(model, device)

    # The trainer may write its next version over the tensors as soon as this has returned.
    torch.get_device_module(device).synchronize()
    _complete_names.clear()
    _complete_names.update(tensors)
