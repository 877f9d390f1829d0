"""Compare every parallel layout, on real ranks over gloo, with one process on plain rows.

Each row is two updates of a tiny random model in fp32. It gives the largest error on any rank: absolute for
the loss and the weights, and relative for the rest. The exit status is 1 if any is over 1e-5.
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from rlvr.training.config import ParallelConfig
from rlvr.training.families import EXPERT_FAMILIES, TENSOR_FAMILIES
from tests.layouts import CASES, CONFIGS, CONTEXT_CASES, ROUNDS, TOLERANCE, Case, compare

Layout = dict[str, int]
COLUMNS = ("loss", "grad_norm", "gradient", "weights", "weight_size", "scores")


def layouts(ranks: int) -> list[Layout]:
    """List the layouts that so many ranks allow, each with only the keys that are over 1."""
    found = []
    for context, tensor, expert in itertools.product([1, 2, 4], repeat=3):
        sizes = {"context": context, "tensor": tensor, "expert": expert}
        # With as many expert ranks as tensor ranks, a layout is that of `tensor` alone.
        if ParallelConfig(**sizes).allows(ranks) and (expert == 1 or expert > tensor):
            found.append({key: size for key, size in sizes.items() if size > 1})
    return found


def suits(case: Case, layout: Layout) -> bool:
    """Tell whether the layout can split the case's model."""
    if any(case is each for each in CONTEXT_CASES.values()):
        return set(layout) == {"context"}
    family = CONFIGS[case.model].get("model_type", case.model)
    if "expert" in layout and family not in EXPERT_FAMILIES:
        return False
    return "tensor" not in layout or family in TENSOR_FAMILIES


def print_row(rows: list[tuple[str, Layout]], number: int, by_rank: list[dict[str, float]]) -> None:
    """Print one of the rows, with the largest errors of any rank."""
    name, layout = rows[number]
    keys = " ".join(f"{key}={size}" for key, size in layout.items()) or "FSDP2 alone"
    worst = [f"{np.max([errors[column] for errors in by_rank]):.0e}" for column in COLUMNS]
    print(f"| {len(by_rank)} | {keys} | {name} | {' | '.join(worst)} |", flush=True)


def main() -> int:
    """Print the table, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument(
        "--families", action="store_true", help="try each family, under tensor and expert alone"
    )
    parser.add_argument("--only", nargs="+", help="the names of the cases or the families to run")
    options = parser.parse_args()

    cases = CASES | CONTEXT_CASES
    if options.families:
        cases = {family: Case(family, train=ROUNDS) for family in sorted(TENSOR_FAMILIES | EXPERT_FAMILIES)}
    if options.only:
        cases = {name: cases[name] for name in options.only}

    passed = True
    print(f"| ranks | layout | case | {' | '.join(COLUMNS)} |")
    print("|---" * (3 + len(COLUMNS)) + "|", flush=True)
    for ranks in options.ranks:
        chosen = [{"tensor": 2}, {"expert": 2}] if options.families else layouts(ranks)
        rows = [(name, layout) for layout in chosen for name in cases if suits(cases[name], layout)]
        runs = [(cases[name], layout) for name, layout in rows]
        with tempfile.TemporaryDirectory() as folder:
            results = compare(runs, ranks, Path(folder), partial(print_row, rows))
        for by_rank in results:
            passed &= all(error <= TOLERANCE for errors in by_rank for error in errors.values())
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
