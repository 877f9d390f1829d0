"""Measure the time and memory that it takes to read, split and hash files of GSM8K-sized rows."""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from rlvr.data.config import DataConfig
from rlvr.data.splits import load_splits

WORDS = ["shop", "sells", "pens", "each", "day", "and", "how", "many", "are", "left", "after", "twelve"]


def rows(number: int) -> Iterator[dict[str, str]]:
    """Yield distinct rows of about 530 bytes."""
    rng = random.Random(0)
    for i in range(number):
        question, working = (" ".join(rng.choices(WORDS, k=size)) for size in (48, 56))
        yield {"question": f"{i}: {question}?", "answer": f"{working}\n#### {i}"}


def write(path: Path, number: int) -> None:
    """Write rows in the format that the suffix names."""
    source = rows(number)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        schema = pyarrow.schema({"question": pyarrow.string(), "answer": pyarrow.string()})
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(source, 100_000)):
                writer.write_table(pyarrow.Table.from_pylist(batch))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["question", "answer"]])
            csv.writer(file).writerows(row.values() for row in source)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in source)
        else:  # one list, on one line
            file.writelines(("," if i else "[") + json.dumps(row) for i, row in enumerate(source))
            file.write("]")


def load(path: Path) -> dict[str, Any]:
    """Do what a launch does with its data."""
    start = time.perf_counter()
    splits = load_splits(DataConfig(train=str(path)), "")
    splits.fingerprint()
    return {
        "tasks": len(splits.everything),
        "seconds": round(time.perf_counter() - start, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }


def main() -> None:
    """Print a line of JSON for each format and size. Each is read by a new process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    sizes = parser.parse_args().sizes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        for suffix in ("jsonl", "json", "csv", "parquet"):
            for size in sizes:
                with tempfile.TemporaryDirectory() as folder:
                    process.submit(write, path := Path(folder, f"rows.{suffix}"), size).result()
                    print(json.dumps({suffix: process.submit(load, path).result()}), flush=True)


if __name__ == "__main__":
    main()
