"""Our weight-transfer engine, which runs inside each of vLLM's workers. Only vLLM imports this module.

vLLM calls it for `/start_weight_update`, `/update_weights` and `/finish_weight_update`. It takes a version
from the trainer's shared memory, from a folder, or from differences, which it hands to vLLM's `sparse_disk`
engine. Whatever the source, it checks what it reads against the trainer's checksums, and that no part of the
model is left without a value. LoRA adapters get the same checks, in `WorkerExtension`.
The code is the same on a CPU and on a GPU.
"""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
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

from rlvr.engines.vllm_server import TRANSFER_BACKEND, USER_EXTENSION_VARIABLE
from rlvr.engines.weights import REFUSAL
from rlvr.errors import first_line
from rlvr.models.hardware import is_out_of_memory
from rlvr.training.weight_sync.manifest import ADAPTER_FILE, WEIGHTS_FILE
from rlvr.training.weight_sync.reading import (
    MismatchError,
    apply_difference,
    read_full_version,
    read_memory,
    verify_difference,
)

FROM_MEMORY = "the trainer's memory"
FROM_FULL_VERSION = "a full version"


@dataclass
class Update(WeightTransferUpdateInfo):
    """The body of `/update_weights`. `rlvr.engines.weights.Weights` explains the fields."""

    version: int
    folder: str
    address: str | None
    full_version: int | None
    differences: list[tuple[int, str, str]]  # version, path, checksum
    differences_follow: bool


@dataclass
class Report:
    """How the last update went, for the run's log."""

    source: str = ""
    bytes_read: int = 0
    """From the disk."""
    warning: str = ""


class VerifiedTransferEngine(WeightTransferEngine[WeightTransferInitInfo, Update]):
    """Loads a whole version in each update, so it also refills a server that has slept at level 2."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = Update
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        speculation = self.vllm_config.speculative_config
        if speculation and speculation.rejection_sample_method not in ("standard", "block"):
            # The launch refuses these too, unless they are in a file that it cannot read.
            raise ValueError("This rejection_sample_method biases training. Use standard or block.")
        self.report = Report()
        self._sparse: SparseDiskWeightTransferEngine | None = None
        self._sparse_version = -1
        self._sparse_refusal = ""
        """Why `sparse_disk` cannot serve this model, once it has said so."""
        self._untied_names: set[str] = set()
        self._complete_names: set[str] = set()
        """Checkpoint names that are known to fill the whole model."""

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Do nothing: each update says where its weights are."""

    def start_weight_update(self) -> None:
        """Make the model's tensors writable in the checkpoint's layout."""
        # A layerwise reload unties weights meanwhile, and a tied head has no tensor of its own.
        self._untied_names = {name for name, _ in self.model.named_parameters()}
        start_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        """Load and check one version."""
        self.report = Report()
        # A worker keeps to one thread while it serves. The copies on the host may use OMP_NUM_THREADS.
        with _refusing(), torch.no_grad(), set_default_torch_num_threads():
            if update_info.address:
                self.report.source = FROM_MEMORY
                self._load_whole(read_memory(update_info.address, update_info.version, _own_share()))
            elif not self._advance(update_info):
                self._load_from_folder(update_info)

    def finish_weight_update(self) -> None:
        """Bring the tensors back to the kernels' layout."""
        with _refusing():
            finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Free `sparse_disk`'s copy of the weights."""
        if self._sparse:
            self._sparse.shutdown()
        self._sparse = None

    def _advance(self, update: Update) -> bool:
        """Apply only the differences since the version in hand. Return False if some are not on offer."""
        missing = [each for each in update.differences if each[0] > self._sparse_version]
        if not self._sparse or not missing or missing[0][0] != self._sparse_version + 1:
            return False
        self.report.source = "differences"
        self._verify_differences(missing)
        self._sparse.receive_weights(SparseDiskWeightTransferUpdateInfo(update.version))
        self._sparse_version = update.version
        return True

    def _load_from_folder(self, update: Update) -> None:
        """Load a full version, and the differences after it."""
        self.shutdown()
        self.report.source = FROM_FULL_VERSION
        if update.full_version is None:  # Not the trainer's, so without checksums.
            tensors = {}
            for file in sorted(Path(update.folder).glob("*.safetensors")):
                self.report.bytes_read += file.stat().st_size
                tensors |= load_file(file)
            self._load_whole(tensors)
            return

        file = Path(update.folder, WEIGHTS_FILE)
        self.report.bytes_read += file.stat().st_size
        tensors = read_full_version(file, update.full_version, _own_share())
        if self.vllm_config.load_config.load_format != "dummy":
            # The server started on such a folder, and vLLM checked it then. So the fallback also serves a
            # model that `_load_whole` would refuse for padding which no tensor is meant to fill.
            self._complete_names = set(tensors)
        later = [each for each in update.differences if each[0] > update.full_version]
        self._verify_differences(later)
        if later:
            self.report.source = "a full version and differences"
        if update.differences_follow and self._start_sparse(tensors, update):
            return
        for _, path, _ in later:
            apply_difference(tensors, Path(path))
        self._load_whole(tensors)

    def _start_sparse(self, tensors: Mapping[str, Tensor], update: Update) -> bool:
        """Load through a new `sparse_disk` engine, based on the full version. Return False if it refuses."""
        if self._sparse_refusal or update.full_version is None:
            return False
        # It reads the checkpoint that the server started with, so give it a config that names this one.
        config = copy.copy(self.vllm_config)
        config.model_config = copy.copy(self.model_config)
        config.model_config.model = update.folder
        config.load_config = copy.copy(config.load_config)
        config.load_config.load_format = "safetensors"
        sparse = SparseDiskWeightTransferEngine(self.config, config, self.device, self.model)
        patch_folder = str(Path(update.folder).parent)
        try:
            sparse.init_transfer_engine(SparseDiskWeightTransferInitInfo(patch_folder, update.full_version))
            if tensors.keys() != self._complete_names:
                self._load_whole(tensors)  # It does not notice a tensor that the folder lacks.
            sparse.receive_weights(SparseDiskWeightTransferUpdateInfo(update.version))
        except (RuntimeError, ValueError) as error:
            if _is_the_machines_fault(error):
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

    def _verify_differences(self, differences: list[tuple[int, str, str]]) -> None:
        """Check each file against the trainer's checksum, and count it as read."""
        for _, path, checksum in differences:
            self.report.bytes_read += Path(path).stat().st_size
            verify_difference(Path(path), checksum)

    def _load_whole(self, tensors: Mapping[str, Tensor]) -> None:
        """Load all tensors through the model's own loader. The first time, check that they fill it."""
        model: Any = self.model
        # A quantized model has parameters, such as scales, that it computes for itself.
        check = tensors.keys() != self._complete_names and self.model_config.quantization is None
        names = self._untied_names if check else set()
        parameters = {name: parameter for name, parameter in model.named_parameters() if name in names}

        # vLLM counts a fused parameter as loaded when any part of it is, such as q without k. So fill the
        # parameters with NaN, and see that none is left. Those with padding are zeroed by vLLM instead.
        marked = {
            name: parameter
            for name, parameter in parameters.items()
            if reloads_directly(model)
            and parameter.is_floating_point()
            and not getattr(parameter, "fill_on_reload", False)
        }
        for parameter in marked.values():
            parameter.data.fill_(torch.nan)

        loaded = model.load_weights(tensors.items())

        unfilled = [name for name, parameter in marked.items() if parameter.data.isnan().any()]
        if loaded is not None:  # Some models do not say.
            unfilled += [name for name in parameters if name not in marked and name not in loaded]
        if unfilled:
            raise MismatchError(f"no tensor fills all of {unfilled[0]}")
        self._complete_names = set(tensors)


def _own_share() -> slice:
    """Return the tensors that this worker hashes. Those of one server read the same memory, so they share."""
    workers = get_tp_group()
    return slice(workers.rank_in_group, None, workers.world_size)


def _is_the_machines_fault(error: Exception) -> bool:
    """Tell whether another server might do better with the same weights."""
    return isinstance(error, OSError | torch.AcceleratorError) or is_out_of_memory(error)


@contextmanager
def _refusing() -> Iterator[None]:
    """Mark the errors that are the weights' fault: they stop the run. Any other gets the server replaced."""
    try:
        yield
    except Exception as error:
        if _is_the_machines_fault(error):
            raise
        reason = str(error) if isinstance(error, MismatchError) else first_line(error)[:300]
        raise RuntimeError(f"{REFUSAL}{reason}{REFUSAL}") from error


# vLLM takes one extension, so ours inherits from the user's.
_user_extension = os.environ.get(USER_EXTENSION_VARIABLE)
_Base: Any = resolve_obj_by_qualname(_user_extension) if _user_extension else object


class WorkerExtension(_Base):
    """Mixed into vLLM's worker. Naming it on the command line also has each worker register the engine."""

    def weight_update_report(self: Any) -> dict[str, Any]:
        """Say how the last update went. The driver calls this through `/collective_rpc`."""
        return vars(self.weight_transfer_engine.report)

    def receive_adapter(self: Any, update_info: dict[str, Any]) -> dict[str, Any]:
        """Read and check a LoRA adapter, for the `/v1/load_lora_adapter` that follows. Return a `Report`.

        That route takes only a path, and would serve an adapter that lacks a layer without a word. vLLM can
        load one from tensors, but only inside a worker. So the next load gets these in place of its path.
        """
        update = Update(**update_info)
        folder = Path(update.folder)
        with _refusing():
            if update.address:
                report = Report(FROM_MEMORY)
                tensors = read_memory(update.address, update.version, _own_share())
            else:
                report = Report(FROM_FULL_VERSION, (folder / ADAPTER_FILE).stat().st_size)
                tensors = read_full_version(folder / ADAPTER_FILE, update.version, _own_share())
            config = json.loads((folder / "adapter_config.json").read_text())
        # vLLM keeps the tensors, and the trainer will write its next version over these.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        manager = self.model_runner.lora_manager

        def load_from_tensors(request: LoRARequest) -> Any:
            del manager._load_adapter  # The class's own method shows again.
            return manager._load_adapter(
                _TensorLoRARequest(
                    request.lora_name,
                    request.lora_int_id,
                    request.lora_path,
                    _lora_tensors=copies,
                    _peft_config=config,
                )
            )

        manager._load_adapter = load_from_tensors
        return vars(report)


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, VerifiedTransferEngine)
