"""An event loop whose clock stands still while its process works, or is held up by a busy machine.

Its time passes only in the waits that it asks for. So a test's timers fire in the same order under any load,
while its sockets are real.
"""

import asyncio
import selectors


class SteadySelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        events = super().select(timeout)
        if not events:
            self.now += timeout or 0
        return events


class SteadyLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self.clock = clock
        super().__init__(self.clock)

    def time(self):
        return self.clock.now

    def run_in_executor(self, executor, function, *arguments):
        """Call at once. The clock would go on while a thread waits for its turn."""
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def run_steadily(main, selector_class=SteadySelector):
    """Do what `asyncio.run` does, on a `SteadyLoop` whose time the selector keeps."""
    with asyncio.Runner(loop_factory=lambda: SteadyLoop(selector_class())) as runner:
        return runner.run(main)
