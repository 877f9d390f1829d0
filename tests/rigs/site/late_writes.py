"""With RLVR_TEST_LATE=writes, hold up what a run writes in the background, as a busy machine may.

A test that counts on such work being quick passes on a quiet machine, and fails now and then in CI. These
delays make it fail reliably.
"""

import time
from concurrent.futures import ThreadPoolExecutor

SECONDS_BY_THREAD = {"checkpoint": 1.0, "publish": 0.3, "records": 0.03}

_submit = ThreadPoolExecutor.submit


def submit_with_delay(executor, function, /, *arguments, **keywords):
    seconds = SECONDS_BY_THREAD.get(executor._thread_name_prefix)
    if seconds is None:
        return _submit(executor, function, *arguments, **keywords)

    def delayed():
        time.sleep(seconds)
        return function(*arguments, **keywords)

    return _submit(executor, delayed)


ThreadPoolExecutor.submit = submit_with_delay
