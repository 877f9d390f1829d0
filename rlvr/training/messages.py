"""Messages between the driver and the ranks: pickles, streamed through blocking sockets.

A step's samples are gigabytes of arrays, so no message is ever held as a whole. With protocol 5, pickle hands
over a large array as a view of its memory and gathers small ones into frames of 64 KiB. The receiver reads
each large array straight into its final place. A receiver that is slow makes the sender wait.
"""

import pickle
import socket
from collections.abc import Sequence
from typing import Any, BinaryIO

# Each system call gives up the GIL, which a busy event loop returns only after 5 ms. So calls are large.
BYTES_PER_CALL = 2**25
BUFFERS_PER_CALL = 512  # The kernel takes at most 1,024.


class _Broadcast:
    """The file that pickle writes to. It passes the same memory to every socket."""

    def __init__(self, sockets: Sequence[socket.socket]) -> None:
        self._sockets = sockets
        self._buffers: list[memoryview] = []
        self._size = 0

    def write(self, data: Any) -> None:
        """Queue one of pickle's frames, or an array's memory, without copying it."""
        buffer = pickle.PickleBuffer(data).raw()  # Flat bytes, whatever the array's shape and type.
        self._buffers.append(buffer)
        self._size += len(buffer)
        if self._size >= BYTES_PER_CALL or len(self._buffers) >= BUFFERS_PER_CALL:
            self.flush()

    def flush(self) -> None:
        """Send what is queued."""
        for receiver in self._sockets:
            _send_buffers(receiver, self._buffers)
        self._buffers = []
        self._size = 0


def _send_buffers(receiver: socket.socket, buffers: list[memoryview]) -> None:
    """Send buffers in one system call, and then whatever a signal or the kernel's limit left over."""
    sent = receiver.sendmsg(buffers) if buffers else 0
    for buffer in buffers:
        # `sent` counts from the start of this buffer.
        if sent < len(buffer):
            receiver.sendall(buffer[sent:])
        sent = max(0, sent - len(buffer))


def send(value: Any, sockets: Sequence[socket.socket]) -> None:
    """Pickle a value once, into every socket. After an error the streams are of no further use."""
    broadcast = _Broadcast(sockets)
    pickle.dump(value, broadcast, protocol=5)
    broadcast.flush()


def receive(incoming: BinaryIO) -> Any:
    """Read the next message from a socket's `makefile("rb")`. Raise `EOFError` if the sender is gone."""
    try:
        return pickle.load(incoming)
    except pickle.UnpicklingError as error:  # It ended in the middle of a message.
        raise EOFError(str(error)) from error
