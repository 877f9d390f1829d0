"""The job that runs an engine's server, and tells the driver its address through a heartbeat file.

This code runs on the server's node, and in its environment. The address is written only once the server
itself listens there, and the server's workers are killed as the job ends.
"""

import json
import os
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rlvr.cluster.heartbeat import INTERVAL, Heartbeat
from rlvr.engines.guard import SECRET_VARIABLE

LOOPBACK = "127.0.0.1"
ALL_INTERFACES = "0.0.0.0"
OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
"""A server has all its files on the disk, and contacts nobody."""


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


class Command(NamedTuple):
    """How a server's process is started."""

    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class ServerJob(ABC):
    """A job for submitit that runs one server. Each engine gives its `command`."""

    model: Path
    """The folder that the server starts on."""
    flags: dict[str, Any]
    """The flags of the engine's command."""
    secret_file: Path
    """submitit pickles the job into its logs, so the job holds the secret's path, and not the secret."""
    heartbeat_file: Path
    remote: bool
    """Whether the driver may be on another node. If not, the server listens on loopback only."""
    takes_updates: bool = False
    """Whether it will be sent new weights or adapters, which a judge never is."""
    disk_fallback: bool = False
    """Whether the user has asked for the plainest way to reload, with `weight_sync=disk`."""

    @abstractmethod
    def command(self, host: str, port: int) -> Command:
        """Return the command of a server that listens there, with all its routes behind `guard`."""

    def __call__(self) -> None:
        """Serve until the server ends, and leave none of its workers behind."""
        # A local job starts with SIGTERM blocked. A server would inherit that, and ends workers with it.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

        listen_host = ALL_INTERFACES if self.remote else LOOPBACK
        url_host = socket.gethostname() if self.remote else LOOPBACK

        # A server may take minutes to start. A bound socket keeps its port from being handed out meanwhile,
        # and with SO_REUSEADDR the server can still listen on it.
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
        """Start the server as the leader of a new process group, which its workers then join."""
        arguments, environment = self.command(host, port)
        environment = environment | OFFLINE | {SECRET_VARIABLE: self.secret_file.read_text()}
        return subprocess.Popen(arguments, env=environment, process_group=0)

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
