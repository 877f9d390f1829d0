"""A private folder for one episode. Each command gets a new sandbox, so only the files outlast it.

What the model has caused raises `ValueError`, with a message for it. Any other error is a failure of ours.
"""

import asyncio
import hashlib
import math
import os
import shlex
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rlvr.errors import RunError
from rlvr.rewards.sandbox import files
from rlvr.rewards.sandbox.launchers import MB, PROGRAMS, Bind, is_root
from rlvr.rewards.sandbox.runner import ProcessResult, Runner, SandboxError, random_user
from rlvr.rewards.sandbox.shell import install_programs, shell_command

KILLED_STATUS = 137
"""What a shell reports for a command that SIGKILL ended."""

PROBE_SECONDS = 60
IMAGE_COPY_SECONDS = 1800
IMAGE_COPY_FILE_MB = 2**16

SETTLED_NS = 2 * 10**9
"""A file that is younger than this could change again, and keep its time stamp."""
MIN_POLL_SECONDS = 0.1

IGNORE_CACHES = shutil.ignore_patterns("__pycache__", ".pytest_cache")
"""They would give hidden tests away."""


class _CachedDigest(NamedTuple):
    """A file's hash, which holds for as long as its inode and its ctime stay the same."""

    stamp: tuple[int, int]
    digest: bytes


class Workspace:
    """A private folder in which a model's shell commands run. Get one from `Sandbox.workspace`.

    Each command runs in a new sandbox, so only files outlast it: no variable, current folder or background
    process. A path is relative to the workspace, or starts with the folder at which commands see it,
    as in `/testbed/solution.py`.

    What the model has caused, such as a path that leads out of the workspace, raises `ValueError` with a
    message to pass on to it. Any other error is the machine's, and should fail the episode.

    Example:
        ```python
        workspace = await sandbox.workspace({"solution.py": "print(1 - 2)"})
        try:
            status, output = await workspace.run("sed -i s/-/+/ solution.py && python solution.py")
            edits = await workspace.changes()
        finally:
            await workspace.close()
        ```
    """

    def __init__(
        self, runner: Runner, image: Path | None, path: str, on_close: Callable[["Workspace"], None]
    ) -> None:
        self._runner = runner
        self._image = image
        self._on_close = on_close

        # The folders on the host.
        self._home = Path(tempfile.mkdtemp(prefix="rlvr-workspace-"))
        self._root = self._home / "files"
        self._programs = self._home / "bin"
        self._empty = self._home / "empty"

        # Where commands see them.
        is_sandboxed = runner.config.kind != "unsafe"
        self._path = path if is_sandboxed else str(self._root)
        self._programs_path = PROGRAMS if is_sandboxed else str(self._programs)
        self._binds = [Bind(self._root, path, writable=True)]
        if not image:
            self._binds.append(Bind(self._programs, PROGRAMS, writable=False))

        # Root runs commands as another user, who must own the files.
        self._user = random_user() if is_sandboxed and is_root() else None
        self._opens_root_home = False

        self._max_growth = runner.config.workspace_mb * MB
        self._max_bytes = math.inf  # It is set once the size of the first content is known.
        self._initial_digests: dict[str, bytes] = {}
        self._digest_cache: dict[str, _CachedDigest] = {}

    async def run(self, command: str, seconds: float = 60) -> tuple[int, str]:
        r"""Run a bash script in a new sandbox, with the workspace as its current folder.

        Args:
            command: The script. Without an image, `python` and `pytest` start the run's own Python.
            seconds: The limit on wall-clock time.

        Returns:
            The exit status, and standard output and standard error together. If the script was stopped for
            its time, its output or its use of the disk, the status is 137 and the last line says which.

        Raises:
            ValueError: The workspace has already grown by more than `sandbox.workspace_mb`,
                or has a folder that cannot be listed.

        Example:
            ```python
            await workspace.run("echo hello")  # (0, "hello\n")
            await workspace.run("sleep 9", seconds=1)  # (137, "\nStopped: out of time.")
            ```
        """
        await self._check_size()
        file_mb = self._runner.config.workspace_mb
        result = await self._run_script(command, self._path, self._binds, seconds, file_mb)

        output = result.output.decode(errors="replace")
        if result.problem:
            return KILLED_STATUS, f"{output}\nStopped: {result.problem}."
        return result.status or 0, output

    def read(self, path: str) -> str:
        """Read a text file.

        Args:
            path: The file's path in the workspace. No part of it may be a link.

        Returns:
            The file's content.

        Raises:
            ValueError: The path is no regular file in the workspace, or the file is larger than
                `sandbox.output_mb` or is not UTF-8.

        Example:
            ```python
            try:
                observation = workspace.read(path_from_the_model)
            except ValueError as error:
                observation = str(error)
            ```
        """
        content = files.read(self._root, self._relative(path), self._runner.config.output_mb * MB)
        try:
            return content.decode()
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text.") from None

    def write(self, path: str, content: str | bytes | None) -> None:
        """Write a file and make its folders, or delete a file.

        Args:
            path: The file's path in the workspace. No part of it may be a link.
            content: The new content. Text is written as UTF-8. None deletes the file, if there is one.

        Raises:
            ValueError: The path to write leads out of the workspace, or to what is no regular file.

        Example:
            ```python
            workspace.write("tests/test_add.py", "from solution import add")
            workspace.write("notes.txt", None)
            ```
        """
        if content is None:
            files.delete(self._root, self._relative(path))
            return
        if isinstance(content, str):
            content = content.encode(errors="replace")
        files.write(self._root, self._relative(path), content, self._user)

    async def changes(self) -> dict[str, bytes | None]:
        """Find the regular files that differ from when the workspace was made.

        Returns:
            The content of each new or changed file, and None for each that is gone, by relative path.

        Raises:
            ValueError: The workspace has grown by more than `sandbox.workspace_mb`,
                or has a folder that cannot be listed.

        Example:
            To test a model's edits where nothing else that it did can interfere:

            ```python
            fresh = await sandbox.workspace(folder=repository)
            for path, content in (await workspace.changes()).items():
                fresh.write(path, content)
            ```
        """
        return await asyncio.to_thread(self._find_changes)

    async def close(self) -> None:
        """Delete the workspace. One that is left open is deleted at the end of the run.

        The deletion is finished even if the caller is cancelled.

        Example:
            ```python
            async with contextlib.AsyncExitStack() as stack:
                workspace = await sandbox.workspace()
                stack.push_async_callback(workspace.close)
            ```
        """
        await asyncio.shield(asyncio.to_thread(self._remove))

    def _remove(self) -> None:
        """Delete the workspace. Any thread may call this."""
        files.remove(self._home)
        self._on_close(self)

    async def _fill(self, added: Mapping[str, str | bytes], folder: Path | None, hide: Sequence[str]) -> None:
        """Put the first content in. `Sandbox.workspace` describes the arguments."""
        for directory in (self._root, self._programs, self._empty):
            directory.mkdir()
            directory.chmod(0o755)
        install_programs(self._programs, self._runner.launcher)
        if self._user:
            os.chown(self._root, self._user, self._user)

        if self._image and self._user:
            await self._open_root_home()
        if self._image and not folder:
            await self._copy_from_image()
        if self._image:
            # An image is read-only, so a folder of its own is hidden by binding an empty one over it.
            for name in hide:
                if self._relative(name).startswith("/"):
                    self._binds.append(Bind(self._empty, name, writable=False))

        await asyncio.to_thread(self._fill_from_host, added, folder, hide)

    async def _open_root_home(self) -> None:
        """Let commands into the image's /root, if it is closed. R2E-Gym's images keep their Python there."""

        async def is_open() -> bool:
            result = await self._run_script("[ -x /root ] || [ ! -e /root ]", "/", [], PROBE_SECONDS, 1)
            return not result.status

        if await is_open():
            return
        self._opens_root_home = True
        try:
            await is_open()
        except SandboxError:  # This machine has no overlays. Most images need nothing from /root.
            self._opens_root_home = False

    async def _copy_from_image(self) -> None:
        """Copy the image's own folder at the workspace's path into the workspace."""
        # At its usual place, the workspace would cover the very folder that is to be copied.
        binds = [Bind(self._root, PROGRAMS, writable=True)]
        script = f"cp -RP --preserve=mode,timestamps {shlex.quote(self._path)}/. . && chmod -R u+rwX ."
        result = await self._run_script(script, PROGRAMS, binds, IMAGE_COPY_SECONDS, IMAGE_COPY_FILE_MB)
        if result.problem or result.status:
            why = result.problem or result.output[-300:].decode(errors="replace").strip()
            raise RunError(f"Cannot copy {self._path} out of {self._image} ({why}). Check the task's path.")

    def _fill_from_host(
        self, added: Mapping[str, str | bytes], folder: Path | None, hide: Sequence[str]
    ) -> None:
        """Copy the folder, delete what is hidden and add files. Then record the size and the hashes."""
        if folder:
            self._copy_folder(folder)
        for name in hide:
            files.delete(self._root, self._relative(name), folders=True)
        for name, content in added.items():
            self.write(name, content)

        self._max_bytes = files.scan(self._root, math.inf).total_bytes + self._max_growth
        self._initial_digests = self._digests()

    def _copy_folder(self, folder: Path) -> None:
        """Copy a folder of the host, and let commands change the copy even if the original is read-only."""
        shutil.copytree(folder, self._root, symlinks=True, ignore=IGNORE_CACHES, dirs_exist_ok=True)
        entries = {"": self._root.stat()} | files.scan(self._root, math.inf).entries
        for name, info in entries.items():
            path = self._root / name
            if not stat.S_ISLNK(info.st_mode):
                permissions = info.st_mode & 0o777
                path.chmod(permissions | stat.S_IRUSR | stat.S_IWUSR)
            if self._user:
                os.lchown(path, self._user, self._user)

    def _relative(self, path: str) -> str:
        """Turn a path as commands see it, such as `/testbed/a.py`, into one relative to the workspace."""
        return path.removeprefix(f"{self._path}/")

    def _find_changes(self) -> dict[str, bytes | None]:
        """Compare the files' hashes with the first ones, and read the files that differ."""
        digests = self._digests()
        changes: dict[str, bytes | None] = {}
        for name in sorted(digests.keys() | self._initial_digests.keys()):
            if name not in digests:
                changes[name] = None
            elif digests[name] != self._initial_digests.get(name):
                changes[name] = files.read(self._root, name, self._max_growth)
        return changes

    def _digests(self) -> dict[str, bytes]:
        """Hash the regular files that can be read. One that has not changed is not read again."""
        digests: dict[str, bytes] = {}
        settled_before = time.time_ns() - SETTLED_NS
        for name, info in files.scan(self._root, self._max_bytes).entries.items():
            stamp = (info.st_ino, info.st_ctime_ns)  # A command can set an mtime, but not a ctime.
            cached = self._digest_cache.get(name)
            if cached and cached.stamp == stamp:
                digests[name] = cached.digest
            elif stat.S_ISREG(info.st_mode):
                with suppress(ValueError):
                    content = files.read(self._root, name, self._max_growth)
                    digests[name] = hashlib.sha256(content).digest()
                    if info.st_ctime_ns < settled_before:
                        self._digest_cache[name] = _CachedDigest(stamp, digests[name])
        return digests

    async def _run_script(
        self, script: str, folder: str, binds: list[Bind], seconds: float, file_mb: int
    ) -> ProcessResult:
        """Run a script in `folder` of a new sandbox, and stop it if the workspace grows too large."""
        runner = self._runner
        programs = "" if self._image else self._programs_path
        command = runner.launcher.command(binds, self._image, overlay=self._opens_root_home)
        command += shell_command(
            runner, folder, programs, self._user, seconds, file_mb, open_root_home=self._opens_root_home
        )
        return await runner.run_shell(command, script.encode(errors="replace"), seconds, self._watch_disk)

    async def _check_size(self) -> None:
        """Raise `ValueError` if the workspace is too large, or cannot be measured."""
        await asyncio.to_thread(files.scan, self._root, self._max_bytes)

    async def _watch_disk(self) -> str:
        """Poll the workspace's size, and return once it is too large."""
        scan_seconds = 0.0
        with suppress(ValueError):
            while True:
                # Measuring takes a fifth of the time at most, however many files there are.
                await asyncio.sleep(MIN_POLL_SECONDS + 4 * scan_seconds)
                start = time.monotonic()
                await self._check_size()
                scan_seconds = time.monotonic() - start
        return "too much on the disk"
