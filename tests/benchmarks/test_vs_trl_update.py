"""`python -m benchmarks.vs_trl_update`, in its small form."""

import json
import subprocess
import sys

import pytest


@pytest.mark.long
def test_both_sides_compute_the_same_gradient():
    command = [sys.executable, "-m", "benchmarks.vs_trl_update", "--small"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    theirs, ours = json.loads(lines[0])["trl"], json.loads(lines[1])["eager"]
    for name in ("short", "long"):
        assert ours[name]["first_grad_norm"] == pytest.approx(theirs[name]["first_grad_norm"], rel=1e-4)
