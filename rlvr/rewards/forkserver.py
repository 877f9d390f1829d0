"""The process behind a `WorkerPool`. It warms up once, and then forks a worker for each socket it is sent.

Imports such as sympy's take seconds, and a fork takes milliseconds. So a worker is cheap to kill and replace.
"""

import os
import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from rlvr.errors import first_line


def main(control_fd: int) -> None:
    """Fork workers until the driver closes the control socket or dies, and then kill them."""
    warm_up = pickle.load(sys.stdin.buffer)
    if warm_up:
        warm_up()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    control = socket.socket(fileno=control_fd)
    try:
        while True:
            _, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=1)
            if not descriptors:
                break
            _fork_worker(control, descriptors[0])
    finally:
        for child in psutil.Process().children():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _fork_worker(control: socket.socket, worker_fd: int) -> None:
    """Start a worker that answers calls on the socket `worker_fd`."""
    if os.fork() == 0:
        try:
            control.close()
            _answer_calls(Connection(worker_fd))
        finally:
            os._exit(0)  # The child must never return into the server's loop.
    os.close(worker_fd)


def _answer_calls(connection: Connection) -> None:
    """Send this worker's pid, and then a pair of result and error for each call."""
    # With a process group of its own, killing the worker also kills whatever a reward has started.
    os.setpgid(0, 0)
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A reward may want the exit status of a subprocess.
    connection.send(os.getpid())

    while True:
        request = connection.recv_bytes()  # This raises when the driver hangs up, which ends the worker.
        try:
            function, arguments = pickle.loads(request)
            reply = pickle.dumps((function(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, _picklable(error)))
        connection.send_bytes(reply)


def _picklable(error: Exception) -> Exception:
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
