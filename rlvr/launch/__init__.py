"""From a command line to jobs: composing, sweeps, estimates, submitting, and the head job."""

from rlvr.launch.main import launch

__all__ = ["launch"]
