"""Rule-based rewards, which compare the answer in a reply with a reference.

`maths.py`, `text.py`, `choice.py` and `shape.py` hold the rewards. `answers.py` finds a reply's final answer
for all of them. A maths answer is then picked out by `math_answers.py`, normalised by `latex.py`, and
compared by `equality.py`, which leaves numbers to `quantities.py` and expressions to `algebra.py`.

A policy exploits whatever a verifier lets through, so a reply that offers several answers earns nothing.
"""
