"""The memory of an update on a long sequence."""

import pytest

from benchmarks.update_memory import measure_update


@pytest.mark.long
def test_memory_grows_linearly_with_length():
    short = measure_update(2_000)
    long = measure_update(20_000)
    # At 20K, even a mask of one byte for each pair of tokens would take 381 MiB.
    assert long["largest_allocation_mib"] == short["largest_allocation_mib"] < 100
    assert 0 < long["peak_mib"] - short["peak_mib"] < 150
