"""`rlvr.Sandbox`, through which an environment runs a model's commands and programs."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlvr.errors import RunError
from rlvr.rewards.config import SandboxConfig
from rlvr.rewards.sandbox.checks import Results, check
from rlvr.rewards.sandbox.launchers import WORKSPACE
from rlvr.rewards.sandbox.runner import Runner
from rlvr.rewards.sandbox.workspace import Workspace


class Sandbox:
    """Runs a model's programs and commands with no network, and with none of your files or variables.

    An environment that has a parameter `sandbox` is given the run's. The run starts and closes it, so an
    environment needs only `workspace` and `check`. The config's `sandbox` section sets the limits.

    Example:
        ```python
        workspace = await sandbox.workspace({"solution.py": "def add(a, b): return a - b"})
        status, output = await workspace.run("sed -i s/-/+/ solution.py", seconds=10)
        results = await sandbox.check(workspace.read("solution.py"), ["assert add(1, 2) == 3"])
        await workspace.close()
        ```
    """

    def __init__(self, config: SandboxConfig, size: int) -> None:
        """Prepare a sandbox without starting anything.

        Args:
            config: The `sandbox` section.
            size: How many programs and commands may run at a time. As many more may run in images.
        """
        self._runner = Runner(config, size)
        # Only Apptainer can run an image, whatever `sandbox.kind` is.
        self._image_runner = Runner(config.model_copy(update={"kind": "apptainer"}), size)
        self._workspaces: set[Workspace] = set()

    @property
    def name(self) -> str:
        """The launcher in use: "bubblewrap", "Apptainer" or "unsafe". It is empty before `start`."""
        return self._runner.name

    async def start(self) -> None:
        """Find a launcher that works on this machine. The run calls this, to fail before any rollout.

        Raises:
            RunError: None works. The message says why.

        Example:
            ```python
            await sandbox.start()
            print(sandbox.name)  # bubblewrap
            ```
        """
        await self._runner.start()

    async def workspace(
        self,
        files: Mapping[str, str | bytes] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        image: str | os.PathLike[str] | None = None,
        path: str = WORKSPACE,
        hide: Sequence[str] = (),
    ) -> Workspace:
        """Make a private folder in `$TMPDIR`, in which commands can run.

        It starts as a copy of `folder`, or else of `path` in `image`, or else empty.

        Args:
            files: Files to add after the copy, by relative path.
            folder: A folder of this machine to copy, such as a repository.
            image: An Apptainer image to run commands in, read-only. It must exist: none is ever pulled.
            path: Where commands find the workspace in the image. Without an image it is always `/testbed`.
            hide: Files and folders to leave out of the copy, such as held-back tests. An absolute path
                outside the workspace is a folder of the image, which then appears empty.

        Returns:
            The workspace. Close it when the episode ends.

        Raises:
            RunError: The folder or the image is missing, `path` cannot be copied, or no sandbox works.

        Example:
            ```python
            workspace = await sandbox.workspace(folder="~/repos/calc", hide=["tests/held_back", ".git"])
            status, output = await workspace.run("pytest -q")
            await workspace.close()
            ```
        """
        folder_path = _absolute(folder)
        image_path = _absolute(image)
        if folder_path and not folder_path.is_dir():
            raise RunError(f"The repository {folder_path} is no folder. Correct the task's path.")

        if image_path:
            await self._start_for_image(image_path)
            workspace = Workspace(self._image_runner, image_path, path, self._workspaces.discard)
        else:
            await self._runner.start()
            workspace = Workspace(self._runner, None, WORKSPACE, self._workspaces.discard)
        self._workspaces.add(workspace)

        filling = asyncio.create_task(workspace._fill(files or {}, folder_path, hide))
        try:
            await asyncio.shield(filling)
        except BaseException:
            # A thread that copies cannot be stopped. It must end before we delete what it writes to.
            await asyncio.gather(filling, return_exceptions=True)
            await workspace.close()
            raise
        return workspace

    async def check(
        self,
        program: str,
        tests: Any,
        *,
        modules: Mapping[str, str] | None = None,
        hold_back: float = 0.5,
        max_tests: int | None = None,
        tolerance: float = 0.0,
    ) -> Results:
        """Grade a Python program test by test, with feedback on the first tests that a model may be shown.

        Args:
            program: The program's source, without a code fence.
            tests: Tests in any form that the reward `code` reads: asserts, `{inputs, outputs}` for standard
                input and output, or the same with `fn_name` for calls.
            modules: The sources of other files that the program may import, by path: `tools/sums.py`.
            hold_back: The share of the tests, rounded up and taken from the end, that is counted and never
                described.
            max_tests: Run only so many tests, those with the longest input. Asserts all run regardless.
            tolerance: How far a decimal may be from the expected one; for one above 1, as a share of it.
                It does not apply to asserts.

        Returns:
            `passed` and `total`, which count all the tests, and `shown`. That has a line for each test that
            is not held back: its failure, or "" if it passed. After a test runs out of time, the rest fail.

        Raises:
            UnusableError: `tests` is empty, or is in no known form.

        Example:
            ```python
            tests = ["assert add(1, 2) == 3", "assert add(2, 0) == 2"]
            results = await sandbox.check("def add(a, b): return a - b", tests)
            results.passed, results.total  # (1, 2)
            results.shown  # ["assert add(1, 2) == 3: got -1"]
            ```
        """
        return await check(self._runner, program, tests, dict(modules or {}), hold_back, max_tests, tolerance)

    def close(self) -> None:
        """Delete the workspaces that are still open, and the sandbox's own files. The run calls this."""
        for workspace in list(self._workspaces):
            workspace._remove()
        self._runner.close()
        self._image_runner.close()

    async def _start_for_image(self, image: Path) -> None:
        """Make sure that the image exists, and that Apptainer works."""
        if not image.exists():  # noqa: ASYNC240 - one look at a file
            raise RunError(
                f"There is no image {image}, and none is ever pulled. Fetch it with `apptainer pull`."
            )
        try:
            await self._image_runner.start()
        except RunError as error:
            # The advice that follows the reason names bubblewrap and `unsafe`, which cannot run an image.
            reason = str(error).partition(" Install")[0]
            raise RunError(f"{image} needs Apptainer. {reason}") from error


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    """Make a path that means the same from any folder."""
    return Path(path).expanduser().absolute() if path else None
