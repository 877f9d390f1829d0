"""Find out whether a run's disk has room, and free what the run can spare."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from rlvr.errors import RunError, is_disk_full
from rlvr.runs.checkpoints import Checkpoints, saved_steps, step_folder
from rlvr.runs.config import CheckpointConfig
from rlvr.runs.directory import RunDirectory
from rlvr.utils.files import remove_folder, remove_leftovers

LEAST_ROOM = 2**20
"""With fewer free bytes than this, a disk counts as full."""
LARGEST_TRIAL = 2**28
"""The most bytes that are really allocated to test a quota. Some file systems have to write them all."""


def has_room(folder: Path, size: int = LEAST_ROOM) -> bool:
    """Tell whether a file of so many bytes would fit. Only trying shows a quota, on bytes or on files."""
    if shutil.disk_usage(folder).free < size:
        return False
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as trial:
            os.posix_fallocate(trial.fileno(), 0, min(size, LARGEST_TRIAL))
            os.fsync(trial.fileno())  # NFS reports a quota only now.
    except OSError as error:
        if is_disk_full(error):
            return False
        raise
    return True


def has_room_to_train(directory: RunDirectory) -> bool:
    """Tell whether there is room for half a checkpoint, which covers the engines' weights and the records.

    The next checkpoint itself can take the place of an old one, if it has to.
    """
    size = 0
    steps = saved_steps(directory.checkpoints)
    if steps:
        files = step_folder(directory.checkpoints, steps[-1]).rglob("*")
        size = sum(file.stat().st_size for file in files)
    return has_room(directory.path, max(LEAST_ROOM, size // 2))


def free_spare_room(directory: RunDirectory, config: CheckpointConfig) -> list[str]:
    """Delete what a run that has no owner can do without, and return the names of the checkpoints in that.

    The two newest checkpoints stay, in case one is damaged. So do the best ones, and all records.
    """
    remove_folder(directory.live)
    remove_leftovers(directory.path)
    remove_leftovers(directory.checkpoints)

    checkpoints = Checkpoints(directory.checkpoints, config)
    spare = checkpoints.damaged()
    with suppress(RunError):  # If one cannot be read, the best are not known.
        spare += checkpoints.outdated(keep_last=2)
    for folder in spare:
        remove_folder(folder)
    return [folder.name for folder in spare]
