"""Make a folder slow to Python on a compute node, as NFS is.

For NFS_DELAY seconds, a node goes on missing a name that it once missed, and lists a folder as it once did,
unless it made the name itself. While NFS_STATE/<node>.stalled exists, its calls on NFS_FOLDER block.

This is not a FUSE mount, because a suspended FUSE server can hang the whole machine.
"""

# pathlib would call the functions that are replaced here.
# ruff: noqa: PTH105, PTH118, PTH119, PTH120, PTH123
import errno
import os
import sys
import time
import zlib

FOLDER, STATE, DELAY = (os.environ.get(f"NFS_{name}", "") for name in ("FOLDER", "STATE", "DELAY"))
NODE = os.environ.get("SLURMD_NODENAME")
real_stat, real_scandir, real_listdir = os.stat, os.scandir, os.listdir


def shared(path):
    """Resolve a path on the shared disk, once the disk answers. Any other gives ""."""
    if not isinstance(path, str | os.PathLike) or not str(path).startswith(FOLDER + "/"):
        return ""
    while os.path.lexists(f"{STATE}/{NODE}.stalled"):
        time.sleep(0.05)
    return os.path.realpath(path)


def note(kind, path):
    return f"{STATE}/{NODE}-{kind}-{zlib.crc32(os.fsencode(path))}"


def remember(kind, path, text=""):
    with open(draft := f"{STATE}/{os.urandom(8).hex()}", "w") as file:
        file.write(text)
    os.replace(draft, note(kind, path))


def recent(kind, path, slack=0):
    try:
        return time.time() - real_stat(note(kind, path)).st_mtime < float(DELAY) + slack
    except FileNotFoundError:
        return False


def own(path):
    return recent("made", path, slack=1)  # The note comes just before the name.


def look_up(path):
    so_far = FOLDER
    for name in path.split("/")[FOLDER.count("/") + 1 :]:
        if recent("missed", so_far := f"{so_far}/{name}") and not own(so_far):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not os.path.lexists(so_far):
            return remember("missed", so_far)
    return None


def audit(event, arguments):
    if event == "open" and not arguments[2] & os.O_CREAT:
        look_up(shared(arguments[0]))
    elif event in ("open", "os.mkdir", "os.rename", "os.symlink", "os.link"):
        path = arguments[event not in ("open", "os.mkdir")]
        if shared(path):
            remember("made", os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


def stat(path, **options):
    look_up(shared(path))
    return real_stat(path, **options)


def known_names(folder):
    look_up(folder)
    if not recent("listed", folder):
        remember("listed", folder, "/".join(real_listdir(folder)))
    with open(note("listed", folder)) as file:
        listed = file.read().split("/")
    return [name for name in real_listdir(folder) if name in listed or own(f"{folder}/{name}")]


def listdir(path=None):
    return known_names(folder) if (folder := shared(path)) else real_listdir(path)


class Entries(filter):
    """An iterator that serves in a `with`."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def scandir(path=None):
    if not (folder := shared(path)):
        return real_scandir(path)
    names = known_names(folder)
    return Entries(lambda entry: entry.name in names, list(real_scandir(path)))


if FOLDER and NODE:
    sys.addaudithook(audit)
    os.stat, os.scandir, os.listdir = stat, scandir, listdir
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supported |= {stat, scandir, listdir}  # shutil asks.
