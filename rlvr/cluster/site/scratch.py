"""Find the folder in which a site wants large files, and which all of its nodes see."""

import getpass
import os
from pathlib import Path

import psutil

VARIABLES = ("SCRATCH", "SCRATCH_DIR", "SCRATCHDIR", "PSCRATCH", "MYSCRATCH")
USUAL_PLACES = ("/scratch/{user}", "/scratch/users/{user}", "/lustre/scratch/{user}", "{home}/scratch")
LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")


def find_scratch() -> Path | None:
    """Return the first likely folder that exists, can be written and is not one node's own disk."""
    named = [os.environ.get(name, "") for name in VARIABLES]
    usual = [place.format(user=getpass.getuser(), home=Path.home()) for place in USUAL_PLACES]

    # If even the home is on a local disk, this machine serves its disks to the others, or is the only one.
    may_be_local = is_on_local_disk(Path.home())
    for place in filter(None, named + usual):
        folder = Path(place).absolute()
        if is_writable_folder(folder) and (may_be_local or not is_on_local_disk(folder)):
            return folder
    return None


def is_writable_folder(folder: Path) -> bool:
    """Tell whether this user can make files in a folder."""
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)  # noqa: PTH112 - never raises


def is_on_local_disk(folder: Path) -> bool:
    """Tell whether a folder is on a kind of file system that only one machine mounts."""
    path = Path(os.path.realpath(folder))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    nearest = next((kinds[parent] for parent in (path, *path.parents) if parent in kinds), None)
    return nearest in LOCAL_FILE_SYSTEMS
