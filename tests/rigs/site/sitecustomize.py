"""Runs at the start of every Python that a test starts: tests/conftest.py puts this folder on PYTHONPATH.

Most of those processes spend longer on importing torch than on their work. A third of that time goes to the
garbage collector, which walks the growing heap of modules again and again, and once more at exit.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
atexit.register(gc.freeze)
os.register_at_fork(after_in_child=gc.freeze)  # A collection would also copy every page of the parent.

if "NFS_FOLDER" in os.environ:
    import slow_nfs  # noqa: F401  Importing it patches `os`.

if os.environ.get("RLVR_TEST_LATE") == "writes":
    import late_writes  # noqa: F401  Importing it patches `ThreadPoolExecutor`.
