"""Score episodes: built-in verifiers, a judge, a code sandbox, reward models and the user's own functions.

`grader.py` turns the config's `reward` key into a tree of `base.Reward`s, and is the place to start reading.
A failure of grading always raises. It is never turned into a reward of 0, which the policy would learn from.
"""
