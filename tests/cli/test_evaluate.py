"""How `rlvr eval` and `rlvr try` find the template that they are given."""

import sys

from rlvr.cli.evaluate import find_template
from tests.launching import GRPO


def test_a_shipped_template_is_imported_under_the_name_that_a_launch_uses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert find_template("grpo").package == GRPO
