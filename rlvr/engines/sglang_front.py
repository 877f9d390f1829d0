"""SGLang's front process, with our guard, our route for weights, and two more checks of a request.

SGLang is given no key of its own, so it has none to print in its log or to show under /server_info.
"""

# SGLang is not in the environment that is type-checked.
# pyright: reportMissingImports=false

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from safetensors.torch import save_file
from sglang.srt.entrypoints import http_server
from sglang.srt.managers import io_struct
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from rlvr.engines.guard import RequireSecret
from rlvr.engines.host_copy import HostCopy
from rlvr.engines.receiving import (
    ADAPTER_CONFIG,
    FROM_FULL_VERSION,
    Report,
    Update,
    marking_refusals,
    read_adapter,
    read_plain_folder,
)
from rlvr.engines.sglang_server import LOAD_ROUTE
from rlvr.training.weight_sync.manifest import ADAPTER_FILE
from rlvr.training.weight_sync.reading import MismatchError


class Manager(TokenizerManager):
    """Takes the requests, and passes them on to the workers."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._host_copy = HostCopy()
        self._loading = asyncio.Lock()
        """A load goes on if its driver dies, and the next driver's must wait for it."""
        self._has_served = False

    async def generate_request(self, generation: Any, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        """Serve a request, unless the server is paused or the request would kill it."""
        if self.is_pause:  # SGLang would hold it back, and then serve it from other weights.
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The server is paused.")
        vocabulary = self.model_config.vocab_size
        ids = generation.input_ids
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise ValueError(f"a token id is out of vocabulary, which has {vocabulary} tokens")

        if not self._has_served:
            self._has_served = True
            await self.freeze_gc()  # SGLang does this after its warm-up, for shorter pauses later.
        async for reply in super().generate_request(generation, *arguments, **options):
            yield reply

    async def load_version(self, update: Update, adapter: str | None, *, new_driver: bool) -> Report:
        """Have the workers load a model, or else an adapter under this name. The server must be paused."""
        async with self._loading:
            if new_driver:
                self._host_copy.forget()
            if adapter:
                return await self._load_adapter(update, adapter)
            return await self._load_model(update)

    async def _load_model(self, update: Update) -> Report:
        """Check a version of the whole model, and send `sglang_worker` to it."""
        with marking_refusals():
            checked, report = await asyncio.to_thread(self._host_copy.reach, update)
        manifest = {"checked": checked._asdict(), "from_trainer": update.from_trainer}
        request = io_struct.UpdateWeightFromDiskReqInput(model_path=update.folder, manifest=manifest)
        success, message, _ = await self.update_weights_from_disk(request)
        if not success:
            raise RuntimeError(message)
        return report

    async def _load_adapter(self, update: Update, name: str) -> Report:
        """Serve an adapter in place of any other."""
        for old_name in list(self.lora_registry.get_all_adapters()):
            result = await self.unload_lora_adapter(io_struct.UnloadLoRAAdapterReqInput(lora_name=old_name))
            if not result.success:
                raise RuntimeError(result.error_message)

        # SGLang takes a path, so the tensors that were checked go through a folder on this node.
        with marking_refusals(), tempfile.TemporaryDirectory(prefix="rlvr-adapter-") as folder:
            report = await asyncio.to_thread(_copy_adapter, update, Path(folder))
            request = io_struct.LoadLoRAAdapterReqInput(lora_name=name, lora_path=folder)
            result = await self.load_lora_adapter(request)
            if not result.success:
                raise MismatchError(result.error_message)
        return report


def _copy_adapter(update: Update, folder: Path) -> Report:
    """Check the trainer's adapter, and write it to a folder."""
    if not update.from_trainer:  # It has no checksums.
        report = Report(FROM_FULL_VERSION)
        tensors = read_plain_folder(Path(update.folder), report)
    else:
        tensors, report = read_adapter(update)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / ADAPTER_FILE)
    shutil.copy(Path(update.folder, ADAPTER_CONFIG), folder)
    return report


async def _load_route(body: dict[str, Any]) -> dict[str, Any]:
    """Serve `LOAD_ROUTE`. The reply has the fields of a `Report`, or the text of what went wrong."""
    manager = http_server.get_global_state().tokenizer_manager
    update = Update(**body["update_info"])
    try:
        return vars(await manager.load_version(update, body["adapter"], new_driver=body["new_driver"]))
    except (RuntimeError, OSError, MemoryError) as error:
        raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)) from error


def prepare_app() -> None:
    """Put all routes behind the run's secret, and add ours."""
    http_server.app.add_middleware(RequireSecret)
    http_server.app.post(LOAD_ROUTE)(_load_route)
    # This would call one of the server's own routes, without the secret.
    http_server._freeze_gc_after_server_warmup = lambda _: None
