"""Build the commands that may start a sandbox on this machine, best first.

A sandbox has no network. It sees the system's programs, this Python and its packages, all read-only,
and an empty /tmp.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlvr.cluster.config import expand_path
from rlvr.cluster.wrappers import in_container
from rlvr.rewards.config import SandboxConfig

MB = 2**20

PYTHON = Path(sys.executable).resolve()
PACKAGES = sorted({str(Path(sysconfig.get_path(name)).resolve()) for name in ("purelib", "platlib")})
SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")

WORKSPACE = "/testbed"
"""Where commands find the files of a workspace."""
PROGRAMS = "/rlvr"
"""Where commands find `python` and `pytest`."""


class Bind(NamedTuple):
    """A folder of the host that a sandbox sees at `destination`."""

    source: Path
    destination: str
    writable: bool


@dataclass(frozen=True)
class Launcher:
    """One way to start a sandbox."""

    name: str
    head: list[str]
    """The start of the command, which binds follow."""
    tail: list[str]
    """The end of the command, unless an image takes its place."""
    python: str
    """The path of this Python inside the sandbox."""
    packages: list[str]
    """The paths of its packages inside the sandbox."""

    def command(
        self, binds: Sequence[Bind] = (), image: Path | None = None, *, overlay: bool = False
    ) -> list[str]:
        """Return the command that runs whatever is appended to it in a new sandbox.

        With `overlay`, changes to the image are allowed. They are kept in memory, until the command ends.
        """
        command = list(self.head)
        if overlay:
            command.append("--writable-tmpfs")
        for source, destination, writable in binds:
            if self.name == "Apptainer":
                mode = "rw" if writable else "ro"
                command += ["--bind", f"{source}:{destination}:{mode}"]
            elif self.name == "bubblewrap":
                flag = "--bind" if writable else "--ro-bind"
                command += [flag, str(source), destination]

        if image:
            return [*command, str(image)]
        return command + self.tail


def launchers(config: SandboxConfig, scratch: Path) -> Iterator[Launcher]:
    """Yield the launchers that `sandbox.kind` allows and that are installed. `scratch` is an empty folder."""
    if config.kind == "unsafe":
        yield Launcher("unsafe", [], [], str(PYTHON), PACKAGES)

    paths = _visible_paths(config)
    if config.kind in ("auto", "bubblewrap"):
        program = shutil.which("bwrap")
        if program:
            yield from _bubblewrap(program, paths, config)
    if config.kind in ("auto", "apptainer"):
        program = shutil.which("apptainer") or shutil.which("singularity")
        if program:
            yield _apptainer(program, paths, scratch / "root")


def is_root() -> bool:
    """Tell whether this process runs as root."""
    return os.getuid() == 0


def _visible_paths(config: SandboxConfig) -> list[Path]:
    """List the host's files and folders that a sandbox sees, without any that lies inside another."""
    libraries = Path(sys.base_prefix).resolve().glob("lib*")
    wanted = [*SYSTEM, PYTHON, *libraries, *PACKAGES, *map(expand_path, config.binds)]
    existing = [Path(path) for path in wanted if Path(path).exists()]

    outermost = []
    for path in dict.fromkeys(existing):
        if not any(other in path.parents for other in existing):
            outermost.append(path)
    return outermost


def _bubblewrap(program: str, paths: list[Path], config: SandboxConfig) -> Iterator[Launcher]:
    """Yield a launcher for version 0.8 or later, and then one for older ones, which cannot limit a /tmp."""
    start = [program]
    if in_container() and not is_root():
        # Apptainer makes a container's root unbindable. In a namespace of our own, it can be bound again.
        unshare = shutil.which("unshare")
        if unshare:
            start = [unshare, "--map-current-user", "--mount", "--propagation", "private", program]

    flags = ["--die-with-parent", "--new-session", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    flags += [f"--unshare-{namespace}" for namespace in ("pid", "net", "ipc", "uts", "cgroup-try")]
    for path in paths:
        for parent in reversed(path.parents[:-1]):
            flags += ["--dir", str(parent)]
        flags += ["--ro-bind", str(path), str(path)]

    user_namespace = []
    if is_root():
        # The harness needs these to become a user of its own.
        flags += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        user_namespace = ["--unshare-user", "--disable-userns"]

    limited_tmp = ["--perms", "1777", "--size", str(config.output_mb * MB), "--tmpfs", "/tmp"]
    # Left writable, /dev would be room to fill that the limit on /tmp does not cover.
    tail = ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    yield Launcher("bubblewrap", [*start, *user_namespace, *limited_tmp, *flags], tail, str(PYTHON), PACKAGES)
    yield Launcher("bubblewrap", [*start, "--dir", "/tmp", *flags], tail, str(PYTHON), PACKAGES)


def _apptainer(program: str, paths: list[Path], root: Path) -> Launcher:
    """Make an empty image in the folder `root`, and return a launcher that binds the paths into it."""
    head = [program, "--silent", "--nocolor", "exec", "--containall", "--no-home"]
    head += ["--net", "--network", "none"]
    head += ["--pwd", "/tmp"]
    head += ["--no-mount", "hostfs,bind-paths,cwd,sys"]
    if is_root():
        # The harness needs these to become a user of its own.
        head += ["--no-privs", "--add-caps", "CAP_SETUID,CAP_SETGID"]

    for folder in ("/tmp", "/var/tmp", "/proc", "/sys", "/dev", "/etc", WORKSPACE, PROGRAMS):
        (root / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)

    # These binds go in the tail, since a user's image has its own system and Python.
    tail = []
    for path in paths:
        inside = _path_in_apptainer(path)
        mount_point = root / inside.lstrip("/")
        folder = mount_point if path.is_dir() else mount_point.parent
        folder.mkdir(parents=True, exist_ok=True)
        mount_point.touch()
        tail += ["--bind", f"{path}:{inside}:ro"]
    tail.append(str(root))

    packages = [_path_in_apptainer(path) for path in PACKAGES]
    return Launcher("Apptainer", head, tail, _path_in_apptainer(PYTHON), packages)


def _path_in_apptainer(path: Path | str) -> str:
    """Place a path in Apptainer, which cannot bind below the empty folders that it gives a container."""
    if str(path).startswith(("/tmp/", "/var/tmp/")):
        return f"/host{path}"
    return str(path)
