"""The job that runs `vllm serve` and announces it by heartbeat."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rlvr.cluster.heartbeat import INTERVAL, Heartbeat
from rlvr.engines.guard import SECRET_VARIABLE, RequireSecret

LOOPBACK = "127.0.0.1"
TRANSFER_BACKEND = "rlvr"
"""The name under which `vllm_worker` registers its weight-transfer engine."""
WORKER_EXTENSION = "rlvr.engines.vllm_worker.WorkerExtension"
USER_EXTENSION_VARIABLE = "RLVR_WORKER_EXTENSION"
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause and reload
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",  # The client hangs up first, so never uses a closing connection.
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": LOOPBACK,  # Its workers' own ports stay off the network.
}


def as_arguments(flags: dict[str, Any]) -> list[str]:
    """Spell flags for a command line: true and false are switches, and null leaves a flag out."""
    arguments = []
    for key, value in flags.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            arguments += [f"--{name}", *map(str, value)]
        elif value is not None:
            arguments += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return arguments


@dataclass(frozen=True)
class VllmServer:
    """A job for submitit. It is pickled into the logs, so it holds the secret's path, not the secret."""

    model: Path
    flags: dict[str, Any]
    secret_file: Path
    heartbeat_file: Path
    remote: bool
    """Whether the driver is on another node. If not, the server listens on loopback only."""
    takes_updates: bool = False
    """Whether it will be sent new weights or adapters, which a judge never is."""
    reloads_layerwise: bool = False
    """Whether to use vLLM's slower way to reload, which asks less of a model than the direct one."""

    def __call__(self) -> None:
        """Serve until the server ends, and leave none of its workers behind."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # vLLM ends its workers with it.
        host, name = ("0.0.0.0", socket.gethostname()) if self.remote else (LOOPBACK, LOOPBACK)
        # A bound socket keeps the port from being handed out; with SO_REUSEADDR, vLLM can still listen on it.
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((host, 0))
            port = reservation.getsockname()[1]
            server, url = self._start(host, port), None
            try:
                while server.poll() is None:
                    url = url or (f"http://{name}:{port}" if _listens(server.pid, port) else None)
                    with suppress(OSError):  # The disk is full, or the run has just ended.
                        Heartbeat(server.pid, url).write(self.heartbeat_file)
                    time.sleep(INTERVAL)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)

    def _start(self, host: str, port: int) -> subprocess.Popen[bytes]:
        """Start the server as the leader of a new process group."""
        environment = os.environ | ENVIRONMENT | {SECRET_VARIABLE: self.secret_file.read_text()}
        guard = f"{RequireSecret.__module__}.{RequireSecret.__name__}"
        flags = dict(self.flags)
        if self.takes_updates:
            environment[USER_EXTENSION_VARIABLE] = flags.get("worker_extension_cls") or ""
            flags["worker_extension_cls"] = WORKER_EXTENSION
        if self.reloads_layerwise:
            environment.setdefault("VLLM_RELOAD_MODE", "layerwise")
        arguments = as_arguments(flags) + as_arguments({"host": host, "port": port, "middleware": guard})
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(self.model), *arguments]
        return subprocess.Popen(command, env=environment, process_group=0)


def _listens(pid: int, port: int) -> bool:
    """Tell whether this very process listens on the port, so that the secret goes to no other."""
    try:
        sockets = psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return False
    return any(s.status == psutil.CONN_LISTEN and s.laddr and s.laddr.port == port for s in sockets)
