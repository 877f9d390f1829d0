"""Compare expressions with sympy and math-verify.

That can take for ever, as with `9^{9^{9^9}}`, so it runs only in worker processes. The driver imports this
module just to name its functions, which is why those import sympy themselves.
"""

import logging
import re
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from rlvr.rewards.verifiers.equality import is_right
from rlvr.rewards.verifiers.latex import SetBuilder, set_builder, split
from rlvr.rewards.verifiers.quantities import read_quantity

MEMORY_BYTES = 2 * 2**30
COMPUTED_DIGITS = 120
COMPARED_DIGITS = 100
"""Irrational numbers are equal if they agree to this many significant digits."""
MAX_VARIABLES = 4
"""With more, there are too many combinations of signs to try."""

# Small, middling and large, and unlikely to be a root or a pole.
_TRIAL_SIZES = (Fraction(7, 19), Fraction(43, 13), Fraction(100_003, 17))

# The parser takes any two numbers in a row for a mixed number, and adds them: "2(3)" and "2 3" would be 5.
_FACTOR_BEFORE_NUMBER = re.compile(r"(?<![_^\d])\d+(?= ?\((?:\d|\\frac))|\)(?= ?\(?(?:\d|\\frac))")
_NUMBERS_IN_A_ROW = re.compile(r"(?<![_^\d])\d+ \d")

_SYMPY_ERRORS = (ArithmeticError, AttributeError, MemoryError, RuntimeError, TypeError, ValueError)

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


def can_parse(text: str) -> bool:
    """Tell whether algebra can read an expression."""
    try:
        return _parse(text) is not None
    except _SYMPY_ERRORS:
        return False


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Parse the whole of a text, or return None. math-verify's own search would settle for a part."""
    from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, latex2sympy
    from sympy import And, Or, Union

    builder = set_builder(text)
    if builder:
        return _parse_set(builder)
    sets = split(text, r"\\cup\b")
    if any(map(set_builder, sets)):
        return Union(*map(_parse, sets))

    for word, join in ((r"\bor\b|\\lor\b|\\vee\b", Or), (r"\band\b|\\land\b|\\wedge\b", And)):
        cases = [case.strip(", ") for case in split(text, word)]
        if len(cases) > 1 and all(_is_condition(_parse(case)) for case in cases):
            return join(*map(_parse, cases))

    cases = split(text, "[,;]")
    if len(cases) > 1 and _exclude_each_other([_parse(case) for case in cases]):
        return Or(*map(_parse, cases))  # The comma of "x < 1, x > 3" cannot mean "and".

    if _NUMBERS_IN_A_ROW.search(text):
        return None
    text = _FACTOR_BEFORE_NUMBER.sub(r"\g<0> \\cdot ", text)

    # The parser knows these two as they were before `normalise`.
    text = text.replace(r"\cr", r"\\").replace(" or ", r" \text{ or } ")
    try:
        return latex2sympy(text, normalization_config=NormalizationConfig(units=False, boxed="none"))
    except Exception:  # Its syntax errors have no type of their own.
        return None


def _exclude_each_other(cases: list[Any]) -> bool:
    """Tell whether parsed values are conditions on one variable, of which no two can both hold."""
    if not all(map(_is_condition, cases)):
        return False
    if len({symbol for case in cases for symbol in case.free_symbols}) != 1:
        return False
    return all(one.as_set().is_disjoint(other.as_set()) for one, other in combinations(cases, 2))


def _parse_set(builder: SetBuilder) -> Any:
    """Work out a set that is given by a condition. If that has other variables too, return the condition."""
    import sympy

    domains = [builder.domain] if builder.domain else []
    conditions = []
    for clause in split(builder.condition, r"[,;](?! ?or\b)(?: ?and\b)?"):
        name, *domain = split(clause, r"\\in\b")
        if name == builder.variable and domain:
            domains += domain
        else:
            conditions.append(_parse(clause))

    if not all(map(_is_condition, conditions)):
        return None
    condition = sympy.And(*conditions)
    sets = [_parse(domain) for domain in domains if domain not in ("R", r"\mathbb{R}")]
    if condition.free_symbols - {_parse(builder.variable)}:
        return None if sets else condition
    return sympy.Intersection(condition.as_set(), *sets)


def _same_expression(answer_text: str, reference_text: str) -> bool:
    """Compare numbers to many digits, and the rest with math-verify, which would round numbers to six."""
    import sympy
    from math_verify import verify

    try:
        answer = _parse(answer_text)
        reference = _parse(reference_text)
        if answer is None or reference is None:
            return False

        # If i is the only variable, it is the imaginary unit.
        symbols = answer.free_symbols | reference.free_symbols
        if [str(symbol) for symbol in symbols] == ["i"]:
            imaginary = dict.fromkeys(symbols, sympy.I)
            answer = answer.xreplace(imaginary)
            reference = reference.xreplace(imaginary)

        if _is_condition(answer) and _is_condition(reference) and not symbols:
            return _comparisons(answer) == _comparisons(reference)  # To math-verify, "1 < 2" is "3 < 4".

        if not _is_number(answer) or not _is_number(reference):
            answer_or_set = _as_set(answer, reference)
            reference_or_set = _as_set(reference, answer)
            if verify(reference_or_set, answer_or_set, timeout_seconds=None):
                return True
            return _same_solutions(answer, reference) or _same_where_real(answer, reference)

        answer = _exact(answer)
        reference = _exact(reference)
        if answer == reference:
            return True
        if (answer.is_Rational and reference.is_Rational) or reference.is_infinite:
            return False
        rounding = max(_rounding(answer_text), _rounding(reference_text))
        return _is_close(answer, reference, rounding)
    except _SYMPY_ERRORS:
        return False  # sympy cannot make sense of the answer.


def _comparisons(condition: Any) -> set[Any]:
    """Return what a condition compares with what, whichever way round it is written."""
    from sympy.core.relational import Relational

    comparisons = set()
    for relation in condition.atoms(Relational):
        if relation.rel_op in ("==", "!="):
            comparisons.add((relation.rel_op, frozenset(map(_exact, relation.args))))
        else:
            comparisons.add((relation.rel_op.replace(">", "<"), _exact(relation.lts), _exact(relation.gts)))
    return comparisons


def _same_solutions(answer: Any, reference: Any) -> bool:
    """Compare inequalities in one variable by their solutions. math-verify compares them side by side."""
    import sympy

    if not _is_condition(answer) or not _is_condition(reference):
        return False
    if answer.has(sympy.Eq) or reference.has(sympy.Eq):
        return False
    if len(answer.free_symbols) != 1 or answer.free_symbols != reference.free_symbols:
        return False
    return answer.as_set() == reference.as_set()


def _same_where_real(answer: Any, reference: Any) -> bool:
    r"""Compare expressions as functions of real variables. To math-verify they are complex.

    So `\sqrt{1/k}` is `1/\sqrt{k}`. But `\sqrt{k^2}` is not `k`, from which it differs below 0.
    """
    import sympy

    if not isinstance(answer, sympy.Expr) or not isinstance(reference, sympy.Expr):
        return False
    variables = sorted(answer.free_symbols | reference.free_symbols, key=str)
    if len(variables) > MAX_VARIABLES:
        return False
    answer = _exact(answer)
    reference = _exact(reference)

    # Trials come first, since the first one rules out nearly every wrong answer.
    for size, signs in product(_TRIAL_SIZES, product((1, -1), repeat=len(variables))):
        point = {}
        for index, (variable, sign) in enumerate(zip(variables, signs, strict=True)):
            point[variable] = sympy.Float(sympy.Rational(sign * size * (index + 1)), COMPUTED_DIGITS)
        given = answer.xreplace(point).evalf(COMPUTED_DIGITS)
        expected = reference.xreplace(point).evalf(COMPUTED_DIGITS)
        is_real = given.is_real or expected.is_real
        if is_real and abs(given - expected) > abs(expected) / 10**COMPARED_DIGITS:
            return False

    # Trials prove nothing, and would miss a difference at whole numbers.
    positive = {variable: sympy.Dummy(positive=True) for variable in variables}
    return sympy.simplify((answer - reference).xreplace(positive)) == 0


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
    from math_verify.grader import unwrap_fcs

    if _is_condition(value) and isinstance(other, sympy.Set):
        condition: Any = unwrap_fcs(value)  # In "0 < f(x) < 1", the variable is f(x).
        return condition.as_set()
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
