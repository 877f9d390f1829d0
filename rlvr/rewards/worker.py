"""The far side of `Workers`: a process that warms up once, and then forks a worker for each socket."""

import os
import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from rlvr.errors import first_line


def main(descriptor: int) -> None:
    """Fork workers until the driver hangs up or dies, and then kill them."""
    warm_up = pickle.load(sys.stdin.buffer)
    if warm_up:
        warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    control = socket.socket(fileno=descriptor)
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if not os.fork():
                try:
                    control.close()
                    _work(Connection(descriptors[0]))
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    finally:
        for child in psutil.Process().children():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _work(connection: Connection) -> None:
    """Answer calls, in a process group that holds whatever they start."""
    os.setpgid(0, 0)
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection.send(os.getpid())
    while request := connection.recv_bytes():
        try:
            function, arguments = pickle.loads(request)
            reply = pickle.dumps((function(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, _portable(error)))
        connection.send_bytes(reply)


def _portable(error: Exception) -> Any:
    """Return an error that survives pickling, with its traceback as a note."""
    note = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(first_line(error))
    error.add_note(note)
    return error


if __name__ == "__main__":
    main(int(sys.argv[1]))
