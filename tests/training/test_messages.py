"""The driver's messages to the ranks."""

import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlvr.training import messages
from rlvr.training.messages import receive, send


@pytest.fixture
def pairs():
    made = [socket.socketpair() for _ in range(2)]
    yield made
    for ours, theirs in made:
        ours.close()
        theirs.close()


def receive_all(connection):
    received = []
    with connection.makefile("rb") as incoming:
        while True:
            try:
                received.append(receive(incoming))
            except EOFError:
                return received


def test_every_rank_gets_every_message_whole_and_in_order(pairs):
    small = [np.arange(i % 50, dtype=np.int32) for i in range(20_000)]
    large = np.arange(300_000, dtype=np.float32).reshape(600, 500)
    arrays = [*small, large, large.T, large[::2], *np.ones((1500, 70_000), dtype=np.uint8)]
    with ThreadPoolExecutor(2) as threads:
        results = [threads.submit(receive_all, theirs) for _, theirs in pairs]
        for message in (("update", arrays), ("offload",)):
            send(message, [ours for ours, _ in pairs])
        for ours, _ in pairs:
            ours.close()
    for result in results:
        (name, received), second = result.result()
        assert (name, second) == ("update", ("offload",))
        assert all(np.array_equal(a, b) and a.dtype == b.dtype for a, b in zip(arrays, received, strict=True))
        assert all(array.flags.writeable for array in received)  # torch warns of arrays that are not.


def test_neither_side_copies_the_arrays_and_a_slow_rank_holds_the_sender_back(pairs):
    ours, theirs = pairs[0]
    arrays = [np.ones(2**20, dtype=np.int32) for _ in range(16)]
    size = sum(array.nbytes for array in arrays)
    tracemalloc.start()
    try:
        sender = threading.Thread(target=send, args=[arrays, [ours]])
        sender.start()
        sender.join(0.2)
        assert sender.is_alive() and tracemalloc.get_traced_memory()[1] < size / 16
        with theirs.makefile("rb") as incoming:
            assert len(receive(incoming)) == 16
        sender.join()
        assert tracemalloc.get_traced_memory()[1] < 1.1 * size
    finally:
        tracemalloc.stop()


def test_a_call_that_is_cut_short_is_finished():
    class Interrupted:
        sent = b""

        def sendmsg(self, buffers):
            self.sent = b"".join(buffers)[:4]
            return 4

        def sendall(self, buffer):
            self.sent += buffer

    receiver = Interrupted()
    messages._send_buffers(receiver, [memoryview(part) for part in (b"abc", b"def", b"gh")])
    assert receiver.sent == b"abcdefgh"


def test_a_sender_that_dies_within_a_message_ends_the_stream(pairs):
    (ours, theirs), (cut, reader) = pairs
    send(list(range(1000)), [ours])
    cut.sendall(theirs.recv(100))
    cut.close()
    assert receive_all(reader) == []
