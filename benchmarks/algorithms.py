"""Train every algorithm on the quick-start task. Print a table, and draw each one's training reward."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.processes import LAUNCH, measure

NAMES = "grpo,dr_grpo,dapo,gspo,cispo,rloo,reinforce_pp,reinforce_pp_baseline,remax,topr,raft,raft_pp,starpo"
SETTINGS = ["train.steps=12", "train.mini_batches=2", "checkpoint.every=0"]
"""With one mini-batch, the losses would all have the same gradient."""
COLUMNS, WIDTH, HEIGHT = 5, 170, 110
STYLE = 'font-family="sans-serif" font-size="11" fill="#667085"'
HEADER = "| algorithm | accuracy before | after | reward in the last 3 steps | groups rolled out |"

Lines = list[dict[str, Any]]


def row(name: str, lines: Lines) -> str:
    """Sum a run up."""
    first, *steps = lines
    cells = [f"{first['eval_accuracy']:.0%}", f"{steps[-1]['eval_accuracy']:.0%}"]
    cells += [
        f"{fmean(step['reward'] for step in steps[-3:]):.2f}",
        str(sum(step["groups"] for step in steps)),
    ]
    return f"| `{name}` | {' | '.join(cells)} |"


def plot(runs: dict[str, Lines]) -> str:
    """Draw a panel for each run, with rewards from 0 to 1 over the steps."""
    panels = []
    for place, (name, (_, *steps)) in enumerate(runs.items()):
        points = [
            f"{24 + 136 * n / (len(steps) - 1):.0f},{92 - 70 * s['reward']:.0f}" for n, s in enumerate(steps)
        ]
        panels.append(
            f'<g transform="translate({place % COLUMNS * WIDTH},{place // COLUMNS * HEIGHT})">'
            f'<text x="24" y="15" fill="#1c2330">{name}</text><text x="12" y="26">1</text>'
            f'<text x="12" y="96">0</text><text x="160" y="105" text-anchor="end">step {len(steps)}</text>'
            '<path d="M24 22h136M24 57h136M24 92h136" stroke="#e3e6ec"/>'
            f'<polyline points="{" ".join(points)}" fill="none" stroke="#3b6fe0" stroke-width="2"/></g>\n'
        )
    size = f'width="{COLUMNS * WIDTH}" height="{-(-len(runs) // COLUMNS) * HEIGHT}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {STYLE}>'
    return f'{start}\n<rect {size} fill="#fff"/>\n{"".join(panels)}</svg>\n'


def main() -> None:
    """Run them all. Other arguments are passed on as overrides."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", default=NAMES)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--plot", type=Path, default=Path("docs/algorithms.svg"))
    options, overrides = parser.parse_known_args()

    def train(name: str) -> Lines:
        with tempfile.TemporaryDirectory() as folder:
            command = [*LAUNCH, f"algorithm={name}", f"run.dir='{folder}'", *SETTINGS, *overrides]
            lines = measure(command, Path(folder), {"OMP_NUM_THREADS": "1"}).lines
        print(row(name, lines), flush=True)
        return lines

    print(f"{HEADER}\n|---|---|---|---|---|")
    with ThreadPoolExecutor(options.jobs) as pool:
        names = options.names.split(",")
        options.plot.write_text(plot(dict(zip(names, pool.map(train, names), strict=True))))


if __name__ == "__main__":
    main()
