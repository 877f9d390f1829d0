"""A main thread that is stuck is told from one that works, or has nothing to do."""

import asyncio
import subprocess
import threading
import time

import pytest

from rlvr.utils.standstill import Standstill, excused

LOOKS = 20


def longest_standstill(main):
    """Run `main(done)` in the main thread, while another looks at it and then sets `done`."""
    done = threading.Event()
    counts = []

    def look():
        standstill = Standstill()
        for _ in range(LOOKS):
            time.sleep(0.02)
            counts.append(standstill.look())
        done.set()

    threading.Thread(target=look).start()
    main(done)
    return max(counts)


def deadlocked(done):
    done.wait()


def blocking_the_loop(done):
    async def reward():
        done.wait()

    asyncio.run(reward())


def waiting_for_a_program(done):
    with subprocess.Popen(["sleep", "60"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        threading.Thread(target=lambda: done.wait() and program.kill()).start()
        program.communicate()


def idle(done):
    asyncio.run(asyncio.to_thread(done.wait))


def waiting_for_a_disk(done):
    with excused():
        done.wait()


def working(done):
    while not done.is_set():
        time.sleep(0.03)
        time.sleep(0.03)


@pytest.mark.parametrize("main", [deadlocked, blocking_the_loop, waiting_for_a_program])
def test_stuck(main):
    assert longest_standstill(main) >= LOOKS / 2


@pytest.mark.parametrize("main", [idle, waiting_for_a_disk, working])
def test_not_stuck(main):
    assert longest_standstill(main) < LOOKS / 2
