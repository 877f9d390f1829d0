"""Start jobs on any node of the allocation.

SLURM runs one task on each node. The first is the driver, which starts its own node's jobs. The others
`serve_node`: they run each job for as long as the driver keeps a request for it in the run directory.
"""

import json
import pickle
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.local import JobSpec, LocalJob
from rlvr.cluster.slurm import JobAttempt
from rlvr.utils.files import read_json, write_text


class Job(Protocol):
    """A process that the driver has asked for: here, on another of its nodes, or through the queue."""

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        ...

    @property
    def waiting(self) -> str:
        """Why the job has yet to start, if it has."""
        ...

    @property
    def log(self) -> Path:
        """The job's output."""
        ...

    def kill(self) -> object:
        """End the job."""


def _mailbox(live: Path, node: int) -> Path:
    """Name a node's folder of requests. A requeued job must not find those of its earlier life."""
    return live / f"node-{node}-of-{JobAttempt.current()}"


class RemoteJob:
    """A job on another node."""

    waiting = ""

    def __init__(self, spec: JobSpec, mailbox: Path) -> None:
        self._request, self._logs = mailbox / f"{secrets.token_hex(4)}.request", spec.logs
        mailbox.mkdir(exist_ok=True)
        self._request.with_suffix(".new").write_bytes(pickle.dumps(spec))
        self._request.with_suffix(".new").rename(self._request)

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        return self._state().get("running", True)

    @property
    def log(self) -> Path:
        """The job's log, or before it has started, the folder for it."""
        return Path(self._state().get("log", self._logs))

    def kill(self) -> None:
        """Withdraw the request."""
        self._request.unlink(missing_ok=True)

    def _state(self) -> dict[str, Any]:
        """Read what the node last said of the job."""
        return read_json(self._request.with_suffix(".json"))


@dataclass(frozen=True)
class Nodes:
    """The driver's way to start jobs."""

    compute: ComputeConfig
    live: Path
    logs: Path
    pythons: dict[str, str | None] = field(default_factory=dict)
    """The wrapped Python of each kind of job that has one."""

    def start(self, kind: str, function: Callable[[], None], node: int, gpus: range | None = None) -> Job:
        """Start a job on a node; the driver's own is 0. Local job ids are unique only within a node."""
        logs = self.logs / kind / (f"node-{node}" if node else "")
        spec = JobSpec(function, logs, self.pythons.get(kind), gpus)
        return RemoteJob(spec, _mailbox(self.live, node)) if node else LocalJob(spec)

    def private_folder(self, kind: str) -> tuple[Path, str]:
        """Make a folder that no earlier launch's job knows, with a new secret in its file `secret`."""
        folder, secret = Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=self.live)), secrets.token_urlsafe(32)
        write_text(folder / "secret", secret, private=True)
        return folder, secret


def serve_node(node: int, live: Path) -> None:
    """Run this node's jobs, until the driver has cleared the mailbox away."""
    jobs: dict[Path, LocalJob] = {}
    reported: dict[Path, bool] = {}
    try:
        mailbox = _mailbox(live, node)
        while not jobs or mailbox.exists():
            requests = set(mailbox.glob("*.request"))
            for request in requests - jobs.keys():
                jobs[request] = LocalJob(pickle.loads(request.read_bytes()))
            for request, job in jobs.items():
                if request not in requests:
                    job.kill()
                elif reported.get(request) != (running := job.running):
                    with suppress(OSError):  # The driver may just have cleared the folder.
                        state = {"running": running, "log": str(job.log)}
                        write_text(request.with_suffix(".json"), json.dumps(state), durable=False)
                        reported[request] = running
            time.sleep(0.5)
    finally:
        for job in jobs.values():
            job.kill()
