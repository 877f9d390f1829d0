"""Build the command that runs a workspace's script inside a sandbox.

An image need not have our Python, so bash does the harness's part: it sets limits and says that it is ready.
The model's text is never in a command line. It arrives on standard input, once the limits hold.
"""

import resource
import shlex
from pathlib import Path

from rlvr.rewards.sandbox.harness.start import READY
from rlvr.rewards.sandbox.launchers import MB, Launcher
from rlvr.rewards.sandbox.runner import START_SECONDS, Runner

SPARE_PROCESSES = 2
"""For `timeout` and the shell, which should not count as the script's."""
MOUNT_THREADS = 32
"""Without root, the threads that mount an image count as the script's."""
OPEN_FILES = 1024
KB = 1024

VARIABLES = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def shell_command(
    runner: Runner,
    folder: str,
    programs: str,
    user: int | None,
    seconds: float,
    file_mb: int,
    *,
    open_root_home: bool = False,
) -> list[str]:
    """Return a command that prints `READY`, and then runs its standard input as a bash script.

    Args:
        runner: Has the limits and the launcher.
        folder: The script's working directory, as the sandbox sees it.
        programs: Where the sandbox sees the folder that `install_programs` filled. Empty in an image.
        user: The user id to drop to, if we are root.
        seconds: The script's time limit, which the caller enforces.
        file_mb: The largest file that the script may write.
        open_root_home: Whether to let `user` into an image's /root. That takes an overlay.
    """
    variables = dict(VARIABLES)
    if programs:
        variables["PATH"] = f"{programs}:/usr/bin:/bin"
        variables["PYTHONPATH"] = ":".join(runner.launcher.packages)

    mounts_image = not programs and not user
    steps = [
        f"ulimit {_ulimit_flags(runner, file_mb, mounts_image=mounts_image)}",
        f"printf {READY.decode()}",
        "exec 2>&1",
        f"cd {shlex.quote(folder)}",
        'eval "$(cat)"',
    ]

    # The driver ends a script long before this timeout, unless the driver is gone.
    command = ["timeout", "-s", "KILL", f"{seconds + START_SECONDS:.0f}"]
    command += ["env", *(f"{name}={value}" for name, value in variables.items())]
    command += ["/bin/bash", "-c", " && ".join(steps), "bash"]
    if not user:
        return command

    # No limit on processes holds for root. The new user must be able to open /dev/stdin and /dev/stdout.
    drop_root = f"setpriv --reuid={user} --regid={user} --clear-groups --inh-caps=-all"
    as_root = ["chmod 666 /dev/stdin /dev/stdout"]
    if open_root_home:
        as_root.append("chmod o+rx /root")
    as_root.append(f'exec {drop_root} "$@"')
    return ["/bin/sh", "-c", " && ".join(as_root), "sh", *command]


def install_programs(folder: Path, launcher: Launcher) -> None:
    """Fill a folder with `python`, `python3` and `pytest` scripts that start this Python in a sandbox."""
    for name, arguments in {"python": "", "python3": "", "pytest": "-m pytest"}.items():
        script = folder / name
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(launcher.python)} {arguments} "$@"\n')
        script.chmod(0o755)


def _ulimit_flags(runner: Runner, file_mb: int, *, mounts_image: bool) -> str:
    """Return the arguments of bash's `ulimit`, which takes sizes in KB."""
    memory_kb = _capped(resource.RLIMIT_AS, runner.config.memory_mb * MB) // KB
    file_kb = _capped(resource.RLIMIT_FSIZE, file_mb * MB) // KB
    open_files = _capped(resource.RLIMIT_NOFILE, OPEN_FILES)
    flags = f"-v {memory_kb} -c 0 -f {file_kb} -n {open_files}"
    if runner.config.kind == "unsafe":
        return flags

    processes = runner.process_limit + SPARE_PROCESSES
    if mounts_image:
        processes += MOUNT_THREADS
    return f"{flags} -u {_capped(resource.RLIMIT_NPROC, processes)}"


def _capped(kind: int, wanted: int) -> int:
    """Keep a limit within our own hard limit, which a child cannot raise."""
    _, ceiling = resource.getrlimit(kind)
    if ceiling < 0:  # There is none.
        return wanted
    return min(wanted, ceiling)
