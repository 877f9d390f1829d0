"""Compare expressions with sympy and math-verify.

That can take for ever, as with `9^{9^{9^9}}`, so it runs only in worker processes. The driver imports this
module just to name its functions, which is why those import sympy themselves.
"""

import logging
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any

from rlvr.rewards.verifiers.equality import is_right
from rlvr.rewards.verifiers.quantities import read_quantity

MEMORY_BYTES = 2 * 2**30
COMPUTED_DIGITS = 120
COMPARED_DIGITS = 100
"""Irrational numbers are equal if they agree to this many significant digits."""

_WARM_UP_PAIRS = [
    (r"\frac{\sqrt{3}}{3}", r"3^{-1/2}"),
    (r"(x+\pi)^2", r"\sin x"),
    ("x<2", r"(-\infty,2)"),
]


def warm_up() -> None:
    """Import the parser and fill its caches, once for all the workers that are forked afterwards."""
    logging.disable()  # math-verify warns that its own time limits are off.
    for answer, reference in _WARM_UP_PAIRS:
        _same_expression(answer, reference)
    with suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def decide(answers: Sequence[str], references: Sequence[str], seconds: float) -> bool:
    """Tell whether the answer is one of the references. After `seconds`, the kernel ends this process."""
    # The timer counts CPU time, so a busy machine fails no answer. Its signal has no handler on purpose:
    # one in Python could not interrupt a long multiplication.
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

    if " or " in text:
        cases = [_parse(case) for case in text.split(" or ")]
        if all(_is_condition(case) for case in cases):
            return Or(*cases)

    # The parser knows these two as they were before `normalise`.
    text = text.replace(r"\cr", r"\\").replace(" or ", r" \text{ or } ")
    try:
        return latex2sympy(text, normalization_config=NormalizationConfig(units=False, boxed="none"))
    except Exception:  # Its syntax errors have no type of their own.
        return None


def _same_expression(answer_text: str, reference_text: str) -> bool:
    """Compare numbers to many digits, and the rest with math-verify, which would round numbers to six."""
    import sympy
    from math_verify import verify

    answer = _parse(answer_text)
    reference = _parse(reference_text)
    if answer is None or reference is None:
        return False

    try:
        # If i is the only variable, it is the imaginary unit.
        symbols = answer.free_symbols | reference.free_symbols
        if [str(symbol) for symbol in symbols] == ["i"]:
            imaginary = dict.fromkeys(symbols, sympy.I)
            answer = answer.xreplace(imaginary)
            reference = reference.xreplace(imaginary)

        if not _is_number(answer) or not _is_number(reference):
            answer_or_set = _as_set(answer, reference)
            reference_or_set = _as_set(reference, answer)
            return verify(reference_or_set, answer_or_set, timeout_seconds=None)

        answer = _exact(answer)
        reference = _exact(reference)
        if answer == reference:
            return True
        if (answer.is_Rational and reference.is_Rational) or reference.is_infinite:
            return False
        rounding = max(_rounding(answer_text), _rounding(reference_text))
        return _is_close(answer, reference, rounding)
    except (ArithmeticError, AttributeError, MemoryError, RuntimeError, TypeError, ValueError):
        return False  # sympy cannot make sense of the answer.


def _is_close(answer: Any, reference: Any, rounding: Fraction) -> bool:
    """Compare two numbers to within `rounding`, or if that is 0, to `COMPARED_DIGITS` digits."""
    import sympy

    tolerance = rounding
    if not rounding:
        magnitude = abs(reference.evalf(COMPUTED_DIGITS)) or 1
        tolerance = magnitude * sympy.Rational(1, 10**COMPARED_DIGITS)
    difference = abs((answer - reference).evalf(COMPUTED_DIGITS))
    return bool(difference <= tolerance)


def _exact(number: Any) -> Any:
    """Turn an expression's decimals into fractions, and carry out its operations."""
    import sympy

    fractions = {decimal: sympy.Rational(str(decimal)) for decimal in number.atoms(sympy.Float)}
    return number.xreplace(fractions).doit()


def _rounding(text: str) -> Fraction:
    """Return how far a long decimal may be from the number that it stands for, and 0 for anything else."""
    quantity = read_quantity(text)
    return quantity.rounding if quantity else Fraction(0)


def _as_set(value: Any, other: Any) -> Any:
    """Turn inequalities into intervals, if that is what they are compared with."""
    import sympy

    if _is_condition(value) and isinstance(other, sympy.Set):
        return value.as_set()
    return value


def _is_number(value: Any) -> bool:
    """Tell whether a parsed value is an expression without variables."""
    import sympy

    return isinstance(value, sympy.Expr) and bool(value.is_number)


def _is_condition(value: Any) -> bool:
    """Tell whether a parsed value is a statement, such as an inequality."""
    import sympy
    from sympy.logic.boolalg import Boolean

    # To sympy, a lone variable is a Boolean too.
    return isinstance(value, Boolean) and not isinstance(value, sympy.Symbol)
