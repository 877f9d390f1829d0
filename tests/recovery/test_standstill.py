"""A main thread that is stuck is told from one that works, or has nothing to do."""

import asyncio
import queue
import subprocess
import threading
import time

import pytest

from rlvr.utils.standstill import Standstill, excused

LOOKS = 20
MOST_LOOKS = 1000


def counts_of_looks(main, is_enough):
    """Run `main(done)` in the main thread, while another looks at it. After enough looks it sets `done`."""
    done = threading.Event()
    counts = []

    def look():
        standstill = Standstill()
        for _ in range(MOST_LOOKS):
            time.sleep(0.02)
            counts.append(standstill.look())
            if is_enough(counts):
                break
        done.set()

    threading.Thread(target=look).start()
    main(done)
    return counts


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


@pytest.mark.parametrize("main", [deadlocked, blocking_the_loop, waiting_for_a_program])
def test_stuck(main):
    assert counts_of_looks(main, lambda counts: counts[-1] == LOOKS)[-1] == LOOKS


@pytest.mark.parametrize("main", [idle, waiting_for_a_disk])
def test_a_wait_that_is_allowed_is_not_counted(main):
    # On its way to that wait, the thread may be held up anywhere.
    counts = counts_of_looks(main, lambda counts: counts[-LOOKS:] == [0] * LOOKS)
    assert counts[-LOOKS:] == [0] * LOOKS


def test_a_thread_that_has_moved_on_is_not_stuck():
    asks = queue.SimpleQueue()
    counts = queue.SimpleQueue()

    def look_when_asked():
        standstill = Standstill()
        for _ in iter(asks.get, None):
            counts.put(standstill.look())

    threading.Thread(target=look_when_asked).start()
    seen = []
    for _ in range(LOOKS):  # The looks find it in this function, by turns at two places.
        asks.put("look")
        seen.append(counts.get())
        asks.put("look")
        seen.append(counts.get())
    asks.put(None)
    assert seen == [0] * 2 * LOOKS
