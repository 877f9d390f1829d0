"""Our weight-transfer engine, which runs inside each of vLLM's workers. Only vLLM imports this module.

vLLM calls it for `/start_weight_update`, `/update_weights` and `/finish_weight_update`. It takes a version
from the trainer's shared memory, from a folder, or from differences, which it hands to vLLM's `sparse_disk`
engine. The code is the same on a CPU and on a GPU.

vLLM alone accepts a checkpoint that lacks a tensor, and then samples from a mixture of versions, or after a
sleep from garbage. So whatever the source, this checks what it reads against the trainer's checksums, and
that no part of the model is left without a value. LoRA adapters get the checksums too, in `WorkerExtension`.
"""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.sparse_disk_engine import (
    SparseDiskWeightTransferEngine,
    SparseDiskWeightTransferInitInfo,
    SparseDiskWeightTransferUpdateInfo,
)
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import set_default_torch_num_threads

from rlvr.engines.receiving import (
    ADAPTER_CONFIG,
    FROM_BOTH,
    FROM_DIFFERENCES,
    FROM_FULL_VERSION,
    FROM_MEMORY,
    Report,
    Update,
    is_the_machines_fault,
    marking_refusals,
    read_adapter,
    read_plain_folder,
    verify_differences,
)
from rlvr.engines.vllm_server import TRANSFER_BACKEND, USER_EXTENSION_VARIABLE
from rlvr.errors import first_line
from rlvr.training.weight_sync.manifest import WEIGHTS_FILE
from rlvr.training.weight_sync.reading import (
    MismatchError,
    apply_difference,
    read_full_version,
    read_memory,
)


@dataclass
class VllmUpdate(Update, WeightTransferUpdateInfo):
    """The body of `/update_weights`."""


class VerifiedTransferEngine(WeightTransferEngine[WeightTransferInitInfo, VllmUpdate]):
    """A vLLM weight-transfer engine that checks each version as it loads it.

    Every update writes all of the model, even one that reads only a difference. So it also refills a server
    that has dropped its weights in a sleep.
    """

    init_info_cls = WeightTransferInitInfo
    update_info_cls = VllmUpdate
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        speculation = self.vllm_config.speculative_config
        if speculation and speculation.rejection_sample_method not in ("standard", "block"):
            # The launch refuses these too, unless they are in a file that it cannot read.
            raise ValueError("This rejection_sample_method biases training. Use standard or block.")

        self.report = Report()
        self._sparse: SparseDiskWeightTransferEngine | None = None
        """vLLM's `sparse_disk` engine. It keeps a copy of the weights on the host, for the differences."""
        self._sparse_version = -1
        """The version of that copy."""
        self._sparse_refusal = ""
        """Why `sparse_disk` cannot serve this model, once it has said so."""
        self._parameters_to_fill: set[str] = set()
        """The names of the model's parameters. Tied ones are in it once."""
        self._complete_names: set[str] = set()
        """The tensor names of a checkpoint that is known to fill the whole model."""

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Do nothing: each update says where its weights are."""

    def start_weight_update(self) -> None:
        """Make the model's tensors writable in the checkpoint's layout."""
        # The names are taken first, because a layerwise reload unties weights until it ends. A tied head
        # would then look like a parameter that no tensor fills.
        self._parameters_to_fill = {name for name, _ in self.model.named_parameters()}
        start_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        """Load and check one version, from the cheapest source that can give it."""
        self.report = Report()
        # A worker keeps to one thread while it serves. The copies on the host may use OMP_NUM_THREADS.
        with marking_refusals(), torch.no_grad(), set_default_torch_num_threads():
            if update_info.address:
                self.report.source = FROM_MEMORY
                tensors = read_memory(update_info.address, update_info.version, _tensors_to_hash())
                self._load_whole(tensors)
            elif self._can_catch_up(update_info):
                self._catch_up(update_info)
            else:
                self._load_from_folder(update_info)

    def finish_weight_update(self) -> None:
        """Bring the tensors back to the kernels' layout."""
        with marking_refusals():
            finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Free `sparse_disk`'s copy of the weights."""
        if self._sparse:
            self._sparse.shutdown()
        self._sparse = None

    def _can_catch_up(self, update: Update) -> bool:
        """Tell whether the differences on offer start right after the version that `sparse_disk` has."""
        if not self._sparse:
            return False
        return update.leads_on_from(self._sparse_version)

    def _catch_up(self, update: Update) -> None:
        """Have `sparse_disk` apply the differences since the version that it has."""
        assert self._sparse
        self.report.source = FROM_DIFFERENCES
        verify_differences(update.differences_after(self._sparse_version), self.report)
        # It finds the files for itself, by their versions.
        self._sparse.receive_weights(SparseDiskWeightTransferUpdateInfo(update.version))
        self._sparse_version = update.version

    def _load_from_folder(self, update: Update) -> None:
        """Load a full version, and the differences after it."""
        self.shutdown()  # No differences lead on from `sparse_disk`'s copy, so it is of no more use.
        self.report.source = FROM_FULL_VERSION
        if update.full_version is None:  # The trainer did not write it, so it has no checksums.
            self._load_whole(read_plain_folder(Path(update.folder), self.report))
            return

        file = Path(update.folder, WEIGHTS_FILE)
        self.report.bytes_read += file.stat().st_size
        tensors = read_full_version(file, update.full_version, _tensors_to_hash())
        if self.vllm_config.load_config.load_format != "dummy":
            # The server started on such a folder, and vLLM checked it then. So the fallback also serves a
            # model that `_load_whole` would refuse for padding which no tensor is meant to fill.
            self._complete_names = set(tensors)

        differences = update.differences_after(update.full_version)
        verify_differences(differences, self.report)
        if differences:
            self.report.source = FROM_BOTH

        # `sparse_disk` costs a copy of the model in host memory, which pays only if differences follow.
        if update.differences_follow and self._try_sparse_disk(tensors, update):
            return
        for difference in differences:
            apply_difference(tensors, difference.path)
        self._load_whole(tensors)

    def _try_sparse_disk(self, tensors: Mapping[str, Tensor], update: Update) -> bool:
        """Load through a new `sparse_disk` engine. Return False if that cannot serve this model.

        Args:
            tensors: The full version, on which the engine is based.
            update: The version to reach.
        """
        if self._sparse_refusal or update.full_version is None:
            return False

        config = self._config_as_if_started_on(update.folder)
        sparse = SparseDiskWeightTransferEngine(self.config, config, self.device, self.model)
        differences_folder = str(Path(update.folder).parent)
        try:
            sparse.init_transfer_engine(
                SparseDiskWeightTransferInitInfo(differences_folder, update.full_version)
            )
            if tensors.keys() != self._complete_names:
                # This load is only for its check: `sparse_disk` does not notice a tensor that is missing.
                self._load_whole(tensors)
            sparse.receive_weights(SparseDiskWeightTransferUpdateInfo(update.version))
        except (RuntimeError, ValueError) as error:
            if is_the_machines_fault(error):
                raise
            sparse.shutdown()
            self._sparse_refusal = first_line(error)
            self.report.warning = (
                f"reads the last full version and all later differences at each step, because vLLM's "
                f"sparse_disk cannot serve it ({self._sparse_refusal})."
            )
            return False

        self._sparse = sparse
        self._sparse_version = update.version
        return True

    def _config_as_if_started_on(self, folder: str) -> Any:
        """Return a copy of vLLM's config that names another checkpoint.

        `sparse_disk` reads the checkpoint that the server started with, which is not the one wanted here.
        """
        config = copy.copy(self.vllm_config)
        config.model_config = copy.copy(self.model_config)
        config.model_config.model = folder
        config.load_config = copy.copy(config.load_config)
        config.load_config.load_format = "safetensors"
        return config

    def _load_whole(self, tensors: Mapping[str, Tensor]) -> None:
        """Load all tensors through the model's own loader. The first time, check that they fill the model."""
        model: Any = self.model
        known_to_fill = tensors.keys() == self._complete_names
        # A quantized model has parameters, such as scales, that it computes for itself.
        quantized = self.model_config.quantization is not None
        if known_to_fill or quantized:
            model.load_weights(tensors.items())
        else:
            self._load_and_check_filled(tensors)
        self._complete_names = set(tensors)

    def _load_and_check_filled(self, tensors: Mapping[str, Tensor]) -> None:
        """Load all tensors, and raise `MismatchError` if any part of a parameter gets no value."""
        model: Any = self.model
        parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if name in self._parameters_to_fill
        }

        # vLLM counts a fused parameter as loaded when any part of it is, such as q without k. So fill the
        # parameters with NaN, and see that none is left.
        marked = {}
        if reloads_directly(model):  # During a layerwise reload, parameters are on the meta device.
            marked = {name: parameter for name, parameter in parameters.items() if _can_mark(parameter)}
        for parameter in marked.values():
            parameter.data.fill_(torch.nan)

        loaded_names = model.load_weights(tensors.items())

        unfilled = [name for name, parameter in marked.items() if parameter.data.isnan().any()]
        # For the other parameters there is only the loader's word, and some models do not give it.
        if loaded_names is not None:
            unfilled += [name for name in parameters if name not in marked and name not in loaded_names]
        if unfilled:
            raise MismatchError(f"no tensor fills all of {unfilled[0]}")


def _can_mark(parameter: Tensor) -> bool:
    """Tell whether a parameter can be filled with NaN, all of which a complete load would overwrite."""
    # vLLM has zeroed a parameter with this flag, since it has padding that loaders may skip.
    has_padding = getattr(parameter, "fill_on_reload", False)
    return parameter.is_floating_point() and not has_padding


def _tensors_to_hash() -> slice:
    """Return this worker's share of the tensors to hash. The workers of a server all read the same bytes."""
    workers = get_tp_group()
    return slice(workers.rank_in_group, None, workers.world_size)


# vLLM takes one extension, so ours inherits from the user's.
_user_extension = os.environ.get(USER_EXTENSION_VARIABLE)
_Base: Any = resolve_obj_by_qualname(_user_extension) if _user_extension else object


class WorkerExtension(_Base):
    """Methods that vLLM mixes into its worker, and that the driver calls through `/collective_rpc`.

    Naming this class on the command line also has each worker import this module, and so register the engine.
    """

    def weight_update_report(self: Any) -> dict[str, Any]:
        """Return the fields of the last update's `Report`."""
        return vars(self.weight_transfer_engine.report)

    def forget_updates(self: Any) -> None:
        """Get ready for the updates of a new driver, which may have gone back to an older checkpoint.

        Its differences must never be applied to the last driver's weights, even if the versions match.
        """
        if self._weight_update_active:  # The last driver died in the middle of one.
            with suppress(RuntimeError):  # The update has loaded nothing, and vLLM ends it all the same.
                self.finish_weight_update()
        self.weight_transfer_engine.shutdown()

    def receive_adapter(self: Any, update_info: dict[str, Any]) -> dict[str, Any]:
        """Read and check a LoRA adapter, for the `/v1/load_lora_adapter` that follows.

        That route takes only a path, and would serve an adapter that lacks a layer without a word. vLLM can
        load one from tensors, but only inside a worker. So the next load gets these in place of its path.

        Args:
            update_info: The fields of an `Update`.

        Returns:
            The fields of a `Report`.
        """
        update = Update(**update_info)
        with marking_refusals():
            tensors, report = read_adapter(update, _tensors_to_hash())
            peft_config = json.loads(Path(update.folder, ADAPTER_CONFIG).read_text())

        # vLLM keeps the tensors, and the trainer will write its next version over these.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        _use_for_next_adapter(self.model_runner.lora_manager, copies, peft_config)
        return vars(report)


def _use_for_next_adapter(manager: Any, tensors: dict[str, Tensor], peft_config: dict[str, Any]) -> None:
    """Have vLLM's LoRA manager take its next adapter, and only that one, from tensors in place of a path."""

    def load_from_tensors(request: LoRARequest) -> Any:
        del manager._load_adapter  # That uncovers the class's own method again.
        from_tensors = _TensorLoRARequest(
            request.lora_name,
            request.lora_int_id,
            request.lora_path,
            _lora_tensors=tensors,
            _peft_config=peft_config,
        )
        return manager._load_adapter(from_tensors)

    manager._load_adapter = load_from_tensors


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, VerifiedTransferEngine)
