"""The job that runs `vllm serve`, and tells the driver its address through a heartbeat file.

This code runs on the server's node. The address is written only once vLLM itself listens there, and vLLM's
workers are killed as the job ends.
"""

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
ALL_INTERFACES = "0.0.0.0"
TRANSFER_BACKEND = "rlvr"
"""The name under which `vllm_worker` registers its weight-transfer engine."""
WORKER_EXTENSION = "rlvr.engines.vllm_worker.WorkerExtension"
USER_EXTENSION_VARIABLE = "RLVR_WORKER_EXTENSION"
"""The environment variable that passes the user's own `worker_extension_cls` on to `vllm_worker`."""

ENVIRONMENT = {
    # Without these two, vLLM has no routes to pause, to sleep, or to load weights and adapters.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # The server has all its files on the disk, and contacts nobody.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # The client drops an idle connection first, and so never uses one that the server is closing.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    # The ports that vLLM's own processes use among themselves stay off the network.
    "VLLM_HOST_IP": LOOPBACK,
}


def as_arguments(flags: dict[str, Any]) -> list[str]:
    """Turn flags into command-line arguments.

    True and False give `--flag` and `--no-flag`, and None leaves the flag out. A list gives several values,
    and a dict gives JSON.
    """
    arguments = []
    for key, value in flags.items():
        name = key.replace("_", "-")
        if value is None:
            continue
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            arguments += [f"--{name}", *map(str, value)]
        elif isinstance(value, dict):
            arguments += [f"--{name}", json.dumps(value)]
        else:
            arguments += [f"--{name}", str(value)]
    return arguments


@dataclass(frozen=True)
class VllmServer:
    """A job for submitit that runs one vLLM server."""

    model: Path
    """The folder that the server starts on."""
    flags: dict[str, Any]
    """The flags of `vllm serve`."""
    secret_file: Path
    """submitit pickles the job into its logs, so the job holds the secret's path, and not the secret."""
    heartbeat_file: Path
    remote: bool
    """Whether the driver may be on another node. If not, the server listens on loopback only."""
    takes_updates: bool = False
    """Whether it will be sent new weights or adapters, which a judge never is."""
    reloads_layerwise: bool = False
    """Whether to use vLLM's slower way to reload, which asks less of a model than the direct one."""

    def __call__(self) -> None:
        """Serve until the server ends, and leave none of its workers behind."""
        # A local job starts with SIGTERM blocked. vLLM would inherit that, and it ends its workers with it.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

        listen_host = ALL_INTERFACES if self.remote else LOOPBACK
        url_host = socket.gethostname() if self.remote else LOOPBACK

        # vLLM may take minutes to start. A bound socket keeps its port from being handed out meanwhile, and
        # with SO_REUSEADDR vLLM can still listen on it.
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((listen_host, 0))
            _, port = reservation.getsockname()

            process = self._start(listen_host, port)
            try:
                self._write_heartbeats(process, url_host, port)
            finally:
                # Workers that outlived their server would keep its GPUs.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _start(self, host: str, port: int) -> subprocess.Popen[bytes]:
        """Start `vllm serve` as the leader of a new process group, which its workers then join."""
        environment = os.environ | ENVIRONMENT | {SECRET_VARIABLE: self.secret_file.read_text()}
        flags = dict(self.flags)
        if self.takes_updates:
            # vLLM takes one extension, so ours takes the place of the user's and inherits from it.
            environment[USER_EXTENSION_VARIABLE] = flags.get("worker_extension_cls") or ""
            flags["worker_extension_cls"] = WORKER_EXTENSION
        if self.reloads_layerwise:
            environment.setdefault("VLLM_RELOAD_MODE", "layerwise")

        # These are not merged into `flags`, where they would replace a middleware of the user's.
        guard = f"{RequireSecret.__module__}.{RequireSecret.__name__}"
        network_flags = {"host": host, "port": port, "middleware": guard}

        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(self.model)]
        command += as_arguments(flags) + as_arguments(network_flags)
        return subprocess.Popen(command, env=environment, process_group=0)

    def _write_heartbeats(self, process: subprocess.Popen[bytes], host: str, port: int) -> None:
        """Rewrite the heartbeat file until the process ends. Once that listens, the file has its URL."""
        url = None
        while process.poll() is None:
            if url is None and _listens(process.pid, port):
                url = f"http://{host}:{port}"
            with suppress(OSError):  # The disk is full, or the run has just ended.
                Heartbeat(process.pid, url).write(self.heartbeat_file)
            time.sleep(INTERVAL)


def _listens(pid: int, port: int) -> bool:
    """Tell whether this very process listens on a port.

    Connecting would not show who answers, and the driver must not send its secret to another process.
    """
    try:
        connections = psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return False
    addresses = [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]
    return any(address and address.port == port for address in addresses)
