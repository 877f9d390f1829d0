"""Start jobs on any node of the head job's allocation.

SLURM runs one task on each node. The first is the driver, which starts its own node's jobs. The others
`serve_node`: they run each job for as long as the driver keeps a request for it in the node's mailbox, a
folder in the run directory. That needs no nested srun, whose steps either hang or get the same GPU.
"""

import json
import pickle
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.local import JobSpec, LocalJob
from rlvr.cluster.slurm import JobAttempt
from rlvr.utils.files import read_json, write_text

POLL_SECONDS = 0.5
SECRET_FILE = "secret"


class Job(Protocol):
    """A process that the driver has asked for: here, on another of its nodes, or through the queue."""

    @property
    def running(self) -> bool:
        """Whether the job has yet to end. A job that has yet to start counts as running."""
        ...

    @property
    def waiting(self) -> str:
        """Why the job is still in SLURM's queue. Empty if it is not."""
        ...

    @property
    def log(self) -> Path:
        """The file with the job's output."""
        ...

    def kill(self) -> object:
        """End the job."""


def _mailbox(live: Path, node: int) -> Path:
    """Return a node's folder of requests.

    Its name has the job attempt in it. After a requeue, a node may start before the driver has cleared
    `live`, and must not run the requests of the attempt before.
    """
    return live / f"node-{node}-of-{JobAttempt.current()}"


@dataclass(frozen=True)
class _PickledFunction:
    """A job's function, which only the job's own process unpickles.

    Unpickling a rank's function imports torch. `serve_node` only passes it on, and need not wait for that.
    """

    pickled: bytes

    def __call__(self) -> None:
        """Unpickle the function and run it."""
        function = pickle.loads(self.pickled)
        function()


class RemoteJob:
    """A job on another node of the allocation. Making one puts its request in that node's mailbox."""

    waiting = ""
    """The node is already ours, so the job never waits in a queue."""

    def __init__(self, spec: JobSpec, mailbox: Path) -> None:
        self._request = mailbox / f"{secrets.token_hex(4)}.request"
        self._logs = spec.logs
        spec = replace(spec, function=_PickledFunction(pickle.dumps(spec.function)))

        # The request gets its name last, so that the node never reads half of it.
        mailbox.mkdir(exist_ok=True)
        draft = self._request.with_suffix(".new")
        draft.write_bytes(pickle.dumps(spec))
        draft.rename(self._request)

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        return self._state().get("running", True)

    @property
    def log(self) -> Path:
        """The job's log, or before it has started, the folder for it."""
        return Path(self._state().get("log", self._logs))

    def kill(self) -> None:
        """Withdraw the request. The node kills the job when it notices."""
        self._request.unlink(missing_ok=True)

    def abort(self) -> None:
        """Ask the node to have the job print its stacks and end."""
        with suppress(OSError):  # On a full disk, the stacks could not be logged either.
            self._request.with_suffix(".abort").touch()

    def _state(self) -> dict[str, Any]:
        """Read what the node last reported of the job, which is nothing before it has started."""
        return read_json(self._request.with_suffix(".json"))


NodeJob = LocalJob | RemoteJob
"""A job on one of the run's own nodes."""


@dataclass(frozen=True)
class Nodes:
    """The nodes of a run, on which the driver starts ranks and servers. A local run has one."""

    compute: ComputeConfig
    live: Path
    """The run's `live/` folder, by way of its owner's link."""
    logs: Path
    pythons: dict[str, str | None] = field(default_factory=dict)
    """For each kind of job that has a wrapper, the shell command for its Python."""

    def start(self, kind: str, function: Callable[[], None], node: int, gpus: range | None = None) -> NodeJob:
        """Start a job.

        Args:
            kind: "trainer", "vllm", "sglang", "judge" or "teacher". It picks the wrapper and the logs.
            function: What the job calls. It is pickled beside the log, so it must hold no secret.
            node: The node's number in the allocation. The driver's own is 0.
            gpus: Which of the node's GPUs the job sees. Left out, all.
        """
        python = self.pythons.get(kind)
        if node == 0:
            return LocalJob(JobSpec(function, self.logs / kind, python, gpus))

        # submitit names a local job's files by its pid, which another node may use too.
        logs = self.logs / kind / f"node-{node}"
        return RemoteJob(JobSpec(function, logs, python, gpus), _mailbox(self.live, node))

    def private_folder(self, kind: str) -> tuple[Path, str]:
        """Make a folder in `live` that no earlier launch's job knows. Return it and its new secret."""
        return private_folder(self.live, kind)


def private_folder(parent: Path, kind: str) -> tuple[Path, str]:
    """Make a folder for a kind of job, with a new secret in its `SECRET_FILE`. Return the two."""
    folder = Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=parent))
    secret = secrets.token_urlsafe(32)
    write_text(folder / SECRET_FILE, secret, private=True)
    return folder, secret


def serve_node(node: int, live: Path) -> None:
    """Start and kill this node's jobs as requests come and go, until the driver has removed the mailbox."""
    mailbox = _mailbox(live, node)
    jobs: dict[Path, LocalJob] = {}
    reported: dict[Path, bool] = {}
    try:
        # The mailbox is made with the first request, so until then its absence means nothing.
        while not jobs or mailbox.exists():
            requests = set(mailbox.glob("*.request"))
            for request in requests - jobs.keys():
                spec = pickle.loads(request.read_bytes())
                jobs[request] = LocalJob(spec)

            for wish in mailbox.glob("*.abort"):
                job = jobs.get(wish.with_suffix(".request"))
                if job and job.running:
                    job.abort()

            for request, job in jobs.items():
                if request in requests:
                    _report_change(request, job, reported)
                else:
                    job.kill()
            time.sleep(POLL_SECONDS)
    finally:
        for job in jobs.values():
            job.kill()


def _report_change(request: Path, job: LocalJob, reported: dict[Path, bool]) -> None:
    """Write a job's state beside its request, unless `reported` shows that the driver has it already."""
    running = job.running
    if reported.get(request) == running:
        return

    state = {"running": running, "log": str(job.log)}
    with suppress(OSError):  # The driver may just have removed the mailbox.
        write_text(request.with_suffix(".json"), json.dumps(state), durable=False)
        reported[request] = running
