"""The first code in a sandbox. It sets limits, says that it is ready, and hands over to the job.

It comes on standard input, followed by the job.
"""

from __future__ import annotations

import marshal
import os
import resource
import signal
import site
import sys

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

READY = b"!"
"""The first byte of output. Without it the sandbox did not start, which says nothing about the program."""


def main(job: dict[str, Any]) -> None:
    """Give up what a program must not have, say so, and do the job."""
    if job["job"] == "run":
        _replace_stdin(job["input"])
    if job["user"] and os.getuid() == 0:
        _become_user(job["user"])  # No limit on processes holds for root.
    _set_limits(job["limits"])
    signal.alarm(job["alarm"])  # The driver ends a program long before this, unless the driver is gone.
    _prepare_python(job["packages"])
    modules = [_load_module(name, code) for name, code in marshal.loads(job["harness"])]

    os.write(1, READY)
    modules[-1].main(job)


def _load_module(name: str, code: CodeType) -> Any:
    """Run a file of the harness, and register it, so that an import of it needs no folder."""
    module = type(sys)(name)
    sys.modules[name] = module
    exec(code, vars(module))
    return module


def _replace_stdin(content: bytes) -> None:
    """Make standard input a file in memory."""
    with open(_file_in_memory(), "wb+") as file:
        file.write(content)
        file.seek(0)
        os.dup2(file.fileno(), 0)


def _file_in_memory() -> int:
    """Return the descriptor of a new memfd. A Python built for old systems, as conda's is, lacks the call."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("input")

    import ctypes  # Only here, since every program would wait for the import.

    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"input", 0)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


def _become_user(user: int) -> None:
    """Drop from root to a user id, with a group of the same number."""
    for descriptor in range(3):
        os.fchmod(descriptor, 0o666)  # The new user must be able to open /dev/stdin and /dev/stdout.
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _set_limits(limits: dict[str, tuple[int, int]]) -> None:
    """Set a soft and a hard limit for each named resource, within the hard limit that we already have."""
    for name, (soft, hard) in limits.items():
        kind = getattr(resource, name)
        _, ceiling = resource.getrlimit(kind)
        if ceiling >= 0:  # A negative one means no limit.
            soft = min(soft, ceiling)
            hard = min(hard, ceiling)
        resource.setrlimit(kind, (soft, hard))


def _prepare_python(packages: list[str]) -> None:
    """Set the environment, the import path and the interpreter's limits that programs expect."""
    os.environ.clear()
    os.environ.update(HOME="/tmp", PATH="/usr/bin:/bin", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    sys.path += packages

    # Solutions to contest problems recurse deeply, and print huge integers.
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    site.setquit()  # Python was started with -S, and so has no `exit` or `quit`.


if __name__ == "__main__":
    main(marshal.load(sys.stdin.buffer))
