"""Run this template: python -m templates.rl.rlvr.vision.launch [key=value ...]."""

import rlvr

if __name__ == "__main__":
    rlvr.main(__package__)
