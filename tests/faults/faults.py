"""What can happen to a run.

A fault is aimed first and hits later, so that two can hit at once. Aiming takes the run and a generator,
waits for a victim, and returns the function that hits, or None if the run has finished meanwhile. Hitting
returns at once, with a function that tells whether the fault is over.
"""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from rlvr.cluster.local import is_alive
from tests.faults.subject import HANG

PARTS = ("driver", "rank", "engine", "judge")


def in_background(function):
    """Start a function, and return one that tells whether it has ended."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return lambda: not thread.is_alive()


def aim_at(action, part, subject, rng):
    """Choose one process of a part, once there is one."""
    victims = subject.until(partial(subject.processes, part))
    if not victims:
        return None
    process, node = rng.choice(victims)
    return partial(action, process, node, subject, rng)


def kill(process, *_):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    return lambda: True


def freeze(process, node, subject, rng):
    """Mostly for good. Otherwise for a time that the run should sit out."""

    def thaw(seconds):
        time.sleep(seconds)
        with suppress(psutil.NoSuchProcess):
            process.resume()

    with suppress(psutil.NoSuchProcess):
        process.suspend()
    if rng.random() < 0.3:
        return in_background(partial(thaw, rng.uniform(1, HANG / 2)))
    return lambda: not is_alive(process)


def preempt(process, node, subject, rng):
    """Take its node, and so every job that is on it."""
    return in_background(partial(subject.cluster.take, node))


def stall(process, node, subject, rng):
    """The shared disk stops answering its node, at times for longer than the run waits."""
    flag = Path(subject.variables["NFS_STATE"], f"{node}.stalled")
    flag.touch()

    def answer_again(seconds):
        time.sleep(seconds)
        flag.unlink(missing_ok=True)

    return in_background(partial(answer_again, rng.uniform(2, 1.5 * HANG)))


def aim_at_files(subject, rng):
    return aim_at(stall, rng.choice(PARTS), subject, rng)


def aim_at_disk(subject, rng):
    """Another user fills the disk, during a checkpoint if the run is training, and at times for long."""
    assert subject.run.parent.is_mount(), "only the run's own small disk may be filled"
    before = set(subject.run.glob("checkpoints/.*.partial"))
    if not subject.is_recovering and not subject.until(
        lambda: set(subject.run.glob("checkpoints/.*.partial")) - before, interval=0.01
    ):
        return None

    def keep_full(seconds):
        """Also take the room that the run makes by deleting files."""
        end = time.monotonic() + seconds
        ballast = subject.run.with_name(f"ballast-{threading.get_ident()}")
        with ballast.open("ab", buffering=0) as file:
            while time.monotonic() < end:
                free = os.statvfs(subject.run)
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), free.f_bavail * free.f_bsize)
                time.sleep(0.05)
        ballast.unlink()

    return partial(in_background, partial(keep_full, rng.uniform(3, 2.5 * HANG)))


def aim_at_checkpoint(subject, rng):
    """Kill the driver, and spoil a file of the newest checkpoint. The run must notice."""
    subject.until(lambda: len(subject.saved()) > 1)
    kill_the_driver = aim_at(kill, "driver", subject, rng)

    def hit():
        kill_the_driver()
        time.sleep(0.2)
        subject.check_nothing_saved_is_lost()
        *older, newest = subject.saved()
        folder = subject.run / "checkpoints" / f"step-{newest:06d}"
        spoil(rng.choice(sorted(path for path in folder.rglob("*") if path.is_file())), rng)
        subject.safe = subject.safe[: older[-1]]
        subject.damaged = newest
        return lambda: subject.damaged is None

    return kill_the_driver and hit


def spoil(path, rng):
    """In place, since the disk may be full."""
    half = path.stat().st_size // 2
    how = rng.choice(["delete", "cut short", "zero"])
    if how == "delete":
        path.unlink()
    elif how == "cut short":
        os.truncate(path, half)
    else:
        with path.open("r+b") as file:
            file.seek(half)
            file.write(bytes(min(half, 4096)))


FAULTS = {
    f"{action.__name__} {part}": partial(aim_at, action, part)
    for action in (kill, freeze, preempt)
    for part in PARTS
} | {"stall files": aim_at_files, "damage checkpoint": aim_at_checkpoint, "fill disk": aim_at_disk}
RESTARTING = ("kill driver", "kill rank", "preempt driver", "preempt rank", "damage checkpoint")
"""The faults after which the head always starts again."""
