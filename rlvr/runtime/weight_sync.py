"""Bring each version of the trainer's weights to the engines.

| engine | the weights' way |
|---|---|
| servers on the trainer's GPUs | shared memory on each node |
| replicas | differences in `live/weights/`, and a full version now and then; adapters whole |
| the embedded engine, beside a trainer in the same process | a copy in memory |
| any other case | a whole folder in `live/weights/` for each version |
"""

import asyncio
import logging
from collections.abc import Set
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rlvr.config.schema import Config
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.engines.pool import Pool
from rlvr.engines.weights import Difference, Weights
from rlvr.errors import explained
from rlvr.runtime.interrupts import Interrupts
from rlvr.runtime.plan import Plan
from rlvr.runtime.rollout_worker import RolloutWorker
from rlvr.training.trainer import ThreadTrainer, Trainer
from rlvr.training.weight_sync import shared_memory
from rlvr.training.weight_sync.versions import Written
from rlvr.utils.concurrency import unless_failed
from rlvr.utils.files import atomic_folder, remove_folder

log = logging.getLogger(__name__)


class WeightSync:
    """Sends the weights after each update, and deletes the files that no server needs any more.

    With staleness and no colocated engine, the trainer waits only for a copy to the host. Episodes under
    way go on with the last version while the next is written, and new ones wait for it.
    """

    def __init__(self, plan: Plan, trainer: Trainer, worker: RolloutWorker, interrupts: Interrupts) -> None:
        self._plan = plan
        self._config = plan.config
        self._trainer = trainer
        self._worker = worker
        self._interrupts = interrupts
        self._colocated = any(engine.colocated for engine in worker.engines)
        """Whether any engine needs the trainer's GPUs. The judge's may, where the policy's does not."""

        self._delivery: asyncio.Task[None] | None = None
        """The work that new episodes wait for."""
        self._replica_delivery: asyncio.Task[None] | None = None
        """The work that only calls on replicas wait for, while colocated servers already sample."""

        self._config_folder = plan.weights / "config"
        """It has the config of the model or of the adapter, and no weights."""
        self._lora_rank = plan.config.train.lora.rank
        self._addresses: tuple[str, ...] | None = None
        """Each node's shared memory, once the trainer has made its buffers."""
        self._on_disk: Weights | None = None
        """The newest version that the trainer has written for servers."""
        self._colocated_weights: Weights | None = None
        """What the colocated servers were last woken with."""
        self._told_of_dense = False
        self._why_not_memory, self._why_not_differences = _fallback_reasons(plan.config)
        # Every value of an adapter changes in a step, and it is small.
        self._differences = not self._why_not_differences and not self._lora_rank

    async def publish(self, version: int) -> None:
        """Send the trainer's weights on their way, as this version."""
        first = self._delivery is None
        await self.delivered()
        engine = self._worker.engines[0]
        if isinstance(engine, Pool):
            await self._publish_to_servers(engine, version)
        elif (
            isinstance(engine, EmbeddedEngine)
            and isinstance(self._trainer, ThreadTrainer)
            and not self._colocated
            and not self._lora_rank
        ):
            await engine.copy(await self._trainer.weights(), version)
            await self._worker.wake_judge()
        else:
            await self._publish_folder(version)

        overlaps = self._config.rollout.max_staleness and not self._colocated and not first
        if self._delivery and not overlaps:
            await self._delivery

    async def wake(self) -> None:
        """Give the GPUs back to the engines, with the version that they had before they slept."""
        if not self._colocated:
            return
        with self._interrupts.held():
            await self._offload_trainer()
        engine = self._worker.engines[0]
        if isinstance(engine, Pool) and self._colocated_weights:
            await self._wake_colocated(engine, self._colocated_weights)
        else:
            await self._worker.wake_judge()

    async def delivered(self) -> None:
        """Wait until no call can start on older weights than the last that were published."""
        if self._delivery:
            await asyncio.shield(self._delivery)

    async def close(self) -> None:
        """Abandon the deliveries."""
        tasks = [task for task in (self._delivery, self._replica_delivery) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _publish_folder(self, version: int) -> None:
        """Have the trainer save a model or an adapter, as transformers or peft would."""
        path = self._plan.weights / f"v{version}"
        with self._interrupts.held(), ExitStack() as writing:
            await self._trainer.publish(writing.enter_context(atomic_folder(path, durable=False)))
            await self._offload_trainer()
            self._delivery = asyncio.create_task(self._deliver_folder(writing.pop_all(), path, version))

    async def _deliver_folder(self, writing: ExitStack, path: Path, version: int) -> None:
        """Have the engines load a folder, once it is written."""
        with writing:
            await self._trainer.published()
        await self._delete_all_but(await self._worker.load(path, version))

    async def _publish_to_servers(self, pool: Pool, version: int) -> None:
        """Stage the weights on the host, from where colocated servers read them and files are written."""
        from_memory = pool.colocated and not self._why_not_memory
        to_disk = pool.has_replicas or not from_memory

        # Staging overwrites the last version, so all who read that must have finished.
        if self._replica_delivery:
            await asyncio.shield(self._replica_delivery)
        await pool.sleep()

        with self._interrupts.held():
            if self._addresses is None:
                await self._prepare(pool, from_memory)
            await self._trainer.stage(version)
            await self._offload_trainer()
            if to_disk:
                await self._trainer.write_staged(self._plan.weights, differences=self._differences)

        if not from_memory:
            self._delivery = asyncio.create_task(self._deliver_from_disk(pool, version))
            return
        if to_disk:
            pool.hold_replicas()
            self._replica_delivery = asyncio.create_task(self._deliver_to_replicas(pool, version))
        weights = Weights(
            self._config_folder,
            version,
            self._lora_rank,
            blank=None if self._lora_rank else self._config_folder,
            addresses=self._addresses or (),
        )
        self._delivery = asyncio.create_task(self._wake_colocated(pool, weights))

    async def _prepare(self, pool: Pool, from_memory: bool) -> None:
        """Have the trainer make its buffers, and say which way the weights will go."""
        ranks_per_node = self._config.compute.ranks_per_node if from_memory else None
        with atomic_folder(self._config_folder, durable=False) as folder:
            self._addresses = tuple(await self._trainer.prepare_staging(folder, ranks_per_node))
        if from_memory:
            log.info("Colocated servers take the weights from the trainer's memory.")
        elif pool.colocated:
            log.warning(f"Each version of the weights goes through the disk in full: {self._why_not_memory}.")
            return
        if pool.has_replicas and self._why_not_differences:
            log.warning(f"Replicas read each version of the weights in full: {self._why_not_differences}.")
        elif pool.has_replicas:
            log.info(f"Replicas read the weights from {self._plan.directory.live / 'weights'}.")

    async def _offload_trainer(self) -> None:
        """Have the trainer leave the GPUs, if an engine needs them."""
        if self._colocated:
            await self._trainer.offload()
            log.debug("The trainer has left the GPUs.")

    async def _wake_colocated(self, pool: Pool, weights: Weights) -> None:
        """Wake the servers on the trainer's GPUs: the policy's with new weights, and then the judge."""
        self._colocated_weights = weights
        await unless_failed(self._trainer.lost, pool.update_colocated(weights))  # Its memory goes with it.
        await self._worker.wake_judge()  # Not at the same time: a server that starts measures free memory.

    async def _deliver_from_disk(self, pool: Pool, version: int) -> None:
        """Send all servers to a version, once it is written."""
        weights = await self._wait_for_files(version)
        pool.update_replicas(weights)
        await self._wake_colocated(pool, weights)
        await self._delete_all_but(weights.files | pool.weights_in_use())

    async def _deliver_to_replicas(self, pool: Pool, version: int) -> None:
        """Send the replicas to a version, once it is written. The rollout has begun, so a failure ends it."""
        try:
            with explained(self._plan.directory.path):
                weights = await self._wait_for_files(version)
                pool.update_replicas(weights)
                await self._delete_all_but(weights.files | pool.weights_in_use())
        except Exception as error:
            pool.fail(error)
            raise

    async def _wait_for_files(self, version: int) -> Weights:
        """Wait for the trainer to write a version, and return all that a server may need to reach it."""
        written = await self._trainer.staged_written()
        self._log_size(version, written)
        new = ()
        if written.difference:
            new = (Difference(version, written.difference, written.difference_checksum),)

        if written.folder:
            weights = Weights(
                written.folder,
                version,
                self._lora_rank,
                blank=self._config_folder if self._differences else None,
                full_version=version,
                differences=new,
                differences_follow=self._differences and not written.dense,
            )
        else:
            assert self._on_disk
            chain = self._on_disk.differences + new
            weights = replace(self._on_disk, version=version, differences=chain, differences_follow=True)
        self._on_disk = weights
        return weights

    def _log_size(self, version: int, written: Written) -> None:
        """Log the bytes that a version has put on the disk."""
        if written.dense and not self._told_of_dense:
            self._told_of_dense = True
            log.info(
                f"Too many values changed in step {version} for a difference, so replicas read a full "
                "version. That is usual in fp32, and at a high learning rate."
            )
        parts = []
        if written.difference:
            share = written.difference_bytes / written.model_bytes
            parts.append(f"a difference of {written.difference_bytes} bytes ({share:.2%} of the model)")
        if written.folder:
            why = ", since too many values changed for a difference" if written.dense else ""
            parts.append(f"a full version of {written.model_bytes} bytes{why}")
        log.debug(f"Published version {version} as {' and '.join(parts)}.")

    async def _delete_all_but(self, needed: Set[Path]) -> None:
        """Delete the other versions and differences."""

        def delete() -> None:
            for folder in set(self._plan.weights.glob("v*")) - needed:
                remove_folder(folder)
            for file in set(self._plan.weights.glob("patch-*")) - needed:
                file.unlink(missing_ok=True)

        await asyncio.to_thread(delete)


def _fallback_reasons(config: Config) -> tuple[str, str]:
    """Say what, if anything, keeps colocated servers from memory, and replicas from differences."""
    rollout = config.rollout
    lora = bool(config.train.lora.rank)
    colocated = ""
    if rollout.colocate:
        colocated = rollout.server.why_full_versions(lora=lora)
        if not shared_memory.SUPPORTED:
            colocated = "only Linux has the shared memory that it needs"
    # Where colocated servers need a full version at each step, replicas read that too.
    return colocated, colocated or rollout.replica_server.why_full_versions(lora=lora)
