"""Notice a generator of tasks that has no end. No number of tasks is refused, since it may only be large."""

import ast
import inspect
import itertools
import linecache
import logging
import time
from collections.abc import Iterable, Iterator
from types import FrameType

import psutil

from rlvr.errors import RunError
from rlvr.types import Task

log = logging.getLogger(__name__)

LOOK_SECONDS = 3
"""A generator is looked at whenever it has gone on for so long."""


def unless_endless(key: str, name: str, generator: Iterable[Task]) -> Iterator[Task]:
    """Pass a generator's tasks on, and refuse it if it is in a loop with no way out or fills the memory.

    Any other that goes on gets a warning.
    """
    cure = f"All tasks are read before the run starts, so if it has no end, add `limit: N` to {key}."
    tasks = iter(generator)
    yield from itertools.islice(tasks, 1)  # What the function loads before its first task does not count.
    process = psutil.Process()
    bytes_at_start = process.memory_info().rss
    next_look = time.monotonic() + LOOK_SECONDS
    has_warned = False

    for count, task in enumerate(tasks, start=2):
        yield task
        if time.monotonic() < next_look:
            continue
        next_look = time.monotonic() + LOOK_SECONDS

        progress = f"{key}: {name} has made {count:,} tasks"
        if _cannot_end(tasks):
            raise RunError(f"{progress}, in a loop that nothing ends. {cure}")
        if process.memory_info().rss - bytes_at_start > psutil.virtual_memory().available:
            raise RunError(f"{progress}, which take over half of the free memory. {cure}")
        if not has_warned:
            log.warning(f"{progress}, and goes on. {cure}")
            has_warned = True


def _cannot_end(generator: Iterator[Task]) -> bool:
    """Tell whether a generator's source proves that it never leaves the loop in which it is paused."""
    frame = generator.gi_frame if inspect.isgenerator(generator) else None
    if not frame:
        return False
    try:
        module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # The file has been edited since.
        return False

    for node in ast.walk(module):  # Outer nodes come first.
        if not isinstance(node, ast.stmt | ast.GeneratorExp):
            continue
        if not frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            continue
        if isinstance(node, ast.Try | ast.With):
            return False  # An exception may be the way out.
        if isinstance(node, ast.GeneratorExp):  # One inside it may be cut short, and does not count.
            return frame.f_code.co_name == "<genexpr>" and _repeats_for_ever(node.generators[0], frame)
        has_exit = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))
        if _repeats_for_ever(node, frame) and not has_exit:
            return True
    return False


def _repeats_for_ever(node: ast.AST, frame: FrameType) -> bool:
    """Tell whether a node is `while True`, or a loop over itertools' `count` or `cycle`."""
    if isinstance(node, ast.While):
        return isinstance(node.test, ast.Constant)
    if not isinstance(node, ast.For | ast.comprehension) or not isinstance(node.iter, ast.Call):
        return False

    name, _, attribute = ast.unparse(node.iter.func).partition(".")
    function = frame.f_locals.get(name, frame.f_globals.get(name))
    if function is itertools:
        function = getattr(itertools, attribute, None)
    return function is itertools.count or function is itertools.cycle
