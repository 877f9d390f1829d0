"""Compare expressions with math-verify. This can take for ever, so it runs only in workers."""

import logging
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rlvr.rewards.verifiers.equality import is_right
from rlvr.rewards.verifiers.quantities import read_quantity

MEMORY_BYTES = 2 * 2**30
DIGITS = 120


def warm_up() -> None:
    """Import the parser and fill its caches, once for all the workers that are forked afterwards."""
    logging.disable()  # It warns that its own time limits are off.
    for pair in [(r"\frac{\sqrt{3}}{3}", r"3^{-1/2}"), (r"(x+\pi)^2", r"\sin x"), ("x<2", r"(-\infty,2)")]:
        _same_expression(*pair)
    with suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def decide(answers: Sequence[str], references: Sequence[str], seconds: float) -> bool:
    """Tell whether the answer is one of the references. After so much CPU time, the kernel ends us."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return any(is_right(answers, reference, _same_expression) for reference in references)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Parse the whole of a text, or return None. math-verify's own search would settle for a part."""
    from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, latex2sympy
    from sympy import Or

    if " or " in text and all(map(_is_condition, cases := [_parse(case) for case in text.split(" or ")])):
        return Or(*cases)
    text = text.replace(r"\cr", r"\\").replace(" or ", r" \text{ or } ")
    try:
        return latex2sympy(text, normalization_config=NormalizationConfig(units=False, boxed="none"))
    except Exception:  # Its syntax errors have no type of their own.
        return None


def _same_expression(answer: str, reference: str) -> bool:
    """Compare numbers to many digits, and the rest with math-verify, which would round numbers to six."""
    import sympy
    from math_verify import verify

    ours, theirs = _parse(answer), _parse(reference)
    if ours is None or theirs is None:
        return False
    try:
        symbols = ours.free_symbols | theirs.free_symbols
        if [str(symbol) for symbol in symbols] == ["i"]:
            ours, theirs = (side.xreplace(dict.fromkeys(symbols, sympy.I)) for side in (ours, theirs))
        if not all(isinstance(side, sympy.Expr) and side.is_number for side in (ours, theirs)):
            ours, theirs = _as_set(ours, theirs), _as_set(theirs, ours)
            return verify(theirs, ours, timeout_seconds=None)
        ours, theirs = (
            side.xreplace({f: sympy.Rational(str(f)) for f in side.atoms(sympy.Float)}).doit()
            for side in (ours, theirs)
        )
        if ours == theirs or (ours.is_Rational and theirs.is_Rational) or theirs.is_infinite:
            return ours == theirs
        rounding = max(q.rounding if (q := read_quantity(text)) else 0 for text in (answer, reference))
        slack = rounding or (abs(theirs.evalf(DIGITS)) or 1) * sympy.Rational(1, 10 ** (DIGITS - 20))
        return bool(abs((ours - theirs).evalf(DIGITS)) <= slack)
    except (ArithmeticError, AttributeError, MemoryError, RuntimeError, TypeError, ValueError):
        return False


def _as_set(value: Any, other: Any) -> Any:
    """Turn inequalities into intervals, if that is what they are compared with."""
    import sympy

    return value.as_set() if _is_condition(value) and isinstance(other, sympy.Set) else value


def _is_condition(value: Any) -> bool:
    """Tell whether a parsed value is a statement, such as an inequality."""
    import sympy
    from sympy.logic.boolalg import Boolean

    return isinstance(value, Boolean) and not isinstance(value, sympy.Symbol)
