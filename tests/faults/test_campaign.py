"""A short form of `python -m tests.faults`. The campaign itself raises at a broken promise."""

import pytest

from tests.faults.campaign import AT_ONCE, OUTCOMES, Strike, campaign


@pytest.mark.slurm
def test_a_run_outlasts_faults_without_help(tmp_path):
    strikes = [
        Strike(AT_ONCE, ("kill judge", "freeze engine")),
        Strike("stall files", ("stall files",)),
        Strike(AT_ONCE, ("damage checkpoint", "fill disk")),
    ]
    results = list(campaign(tmp_path, strikes, seed=0))
    assert [result.strike for result in results] == strikes
    assert results[-1].outcome in OUTCOMES[1:]
