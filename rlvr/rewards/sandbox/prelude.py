"""What a program may use without importing it, as on LeetCode and in the graders of APPS and LiveCodeBench.

Those import everything first. A sandbox starts for each test, so we import only what the program names.
"""

import builtins
import importlib
import re
from functools import cache

from rlvr.rewards.sandbox.harness import leetcode

STAR_IMPORTED = (
    "typing",
    "string",
    "re",
    "datetime",
    "collections",
    "heapq",
    "bisect",
    "copy",
    "math",
    "random",
    "statistics",
    "itertools",
    "functools",
    "operator",
    "io",
    "sys",
    "json",
)
"""These modules are supplied, and so is each of their public names. Of two equal names, the later wins."""
OTHER_NAMES = {
    "fractions": "fractions",
    "time": "time",
    "np": "numpy",
    "sortedcontainers": "sortedcontainers",
    "SortedDict": "sortedcontainers:SortedDict",
    "SortedList": "sortedcontainers:SortedList",
    "SortedSet": "sortedcontainers:SortedSet",
    "ListNode": f"{leetcode.__name__}:ListNode",
    "TreeNode": f"{leetcode.__name__}:TreeNode",
}

# A word that is no attribute: `sqrt` of `sqrt(2)`, but only `math` of `math.sqrt(2)`.
_NAME = re.compile(r"(?<![.\w])\w+")


def typing_imports(source: str) -> dict[str, str]:
    """Return the imports that a test's annotations need. An `add` or a `gcd` there must be the solution's."""
    return {name: origin for name, origin in prelude(source).items() if origin.startswith("typing:")}


def prelude(source: str) -> dict[str, str]:
    """Return the origin of each supplied name that a source has."""
    origins = _origins()
    return {name: origins[name] for name in _NAME.findall(source) if name in origins}


@cache
def _origins() -> dict[str, str]:
    """Say where each supplied name comes from, as `MODULE` or `MODULE:MEMBER`."""
    origins = {}
    for module_name in STAR_IMPORTED:
        module = importlib.import_module(module_name)
        for name in getattr(module, "__all__", dir(module)):
            is_regex_flag = module_name == "re" and len(name) == 1  # A program's `M` is hardly ever that.
            # Built-ins stay: `math.pow` takes no modulus.
            if not (name.startswith("_") or is_regex_flag or hasattr(builtins, name)):
                origins[name] = f"{module_name}:{name}"

    # `random`, `bisect`, `copy` and `datetime` are the modules, and not their members of those names.
    return origins | {name: name for name in STAR_IMPORTED} | OTHER_NAMES
