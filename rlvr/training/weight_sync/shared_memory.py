"""Host memory that the trainer lends to the servers on its node.

The memory is a `memfd`: it has no name in any file system, and the kernel frees it when the last process
that holds it ends, however that happens. A server gets a read-only descriptor of it through a Unix socket
in Linux's abstract namespace, which leaves no file either, and needs only the same network. Anyone on
the node can call such a socket, so each side asks the kernel for the other's user, and refuses a stranger.
"""

import ctypes
import mmap
import os
import secrets
import socket
import struct
import sys
import threading
from contextlib import suppress

SUPPORTED = sys.platform == "linux"
MFD_CLOEXEC = 1
TIMEOUT_SECONDS = 120


class SharedMemory:
    """A writable `buffer`, which this user's processes on the node can `borrow` by its `address`."""

    def __init__(self, size: int) -> None:
        descriptor = _create_memfd()
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            self.buffer = mmap.mmap(descriptor, size)
            # Opening it again is the only way to a descriptor with fewer rights.
            self._read_only = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        finally:
            os.close(descriptor)
        self.description = b""
        """What a borrower is told about the contents."""
        self.address = f"rlvr-weights-{secrets.token_hex(8)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")  # The leading zero byte means the abstract namespace.
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop lending. The memory is freed with the last reference to the buffer."""
        self._listener.shutdown(socket.SHUT_RDWR)  # This ends the thread's `accept`.
        self._thread.join()
        self._listener.close()
        os.close(self._read_only)

    def _serve(self) -> None:
        """Send each caller the descriptor and the description, until `close`."""
        while True:
            try:
                caller, _ = self._listener.accept()
            except OSError:
                return
            with caller, suppress(OSError):  # A server may die at any moment.
                if _peer_user(caller) == os.geteuid():
                    caller.settimeout(TIMEOUT_SECONDS)
                    socket.send_fds(
                        caller, [b"."], [self._read_only]
                    )  # A descriptor needs a byte to go with.
                    caller.sendall(self.description)


def borrow(address: str) -> tuple[mmap.mmap, bytes]:
    """Map a `SharedMemory`, and return it with its description. Writes stay private to this process."""
    with socket.socket(socket.AF_UNIX) as lender:
        lender.connect(f"\0{address}")
        lender.settimeout(TIMEOUT_SECONDS)
        if _peer_user(lender) != os.geteuid():
            raise PermissionError("the shared memory is another user's")
        _, descriptors, _, _ = socket.recv_fds(lender, bufsize=1, maxfds=1)
        if not descriptors:
            raise PermissionError("the trainer lends its memory only to its own user")
        try:
            buffer = mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_COPY)
        finally:
            os.close(descriptors[0])
        with lender.makefile("rb") as rest:
            return buffer, rest.read()


def _create_memfd() -> int:
    """Return a new memfd, from the C library: a Python built for old systems lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"rlvr-weights", MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


def _peer_user(connection: socket.socket) -> int:
    """Return the user id of the process at the other end, as the kernel knows it."""
    layout = struct.Struct("iII")  # process, user, group
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    _, user, _ = layout.unpack(credentials)
    return user
