"""Run the policy's programs where they can do no harm, and decide outside their reach whether they pass.

`sandbox.py` and `workspace.py` are the public interface, and `reward.py` is the reward `code`. They read
tests with `suites.py` and decide them with `verdicts.py`. Below those, `runner.py` starts a command from
`launchers.py` (bubblewrap or Apptainer), and `harness/` is what then runs inside.
"""
