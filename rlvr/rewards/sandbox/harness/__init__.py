"""The code that runs inside a sandbox. `start.py` sets limits, and then does one of three jobs.

- `run.py` runs a program on some input.
- `serve.py` loads a solution and answers calls to it.
- `asserts.py` runs assert statements in a sandbox of their own, in which the solution's functions are
  proxies that make those calls.

Only plain data crosses between the last two, so a solution can choose its results and nothing else.

A sandbox does not see rlvr. The driver sends it the bytecode of the files that `JOB_FILES` names, so those
can import only one another, as `from rlvr.rewards.sandbox.harness.FILE import NAME`. A sandbox starts for
every test, so they import all else only when it is needed.
"""

JOB_FILES = {
    "run": ("common", "leetcode", "run"),
    "serve": ("common", "leetcode", "run", "plain_data", "serve"),
    "asserts": ("common", "plain_data", "asserts"),
}
"""The files that each job needs, each after those that it imports. The last has the job's `main`."""
