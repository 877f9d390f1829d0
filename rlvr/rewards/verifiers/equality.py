"""Decide whether two pieces of normalised maths are the same answer.

Numbers, words, times, lists, tuples and matrices are compared here. What is left is for the caller's algebra.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

from rlvr.rewards.verifiers.latex import bracketed, plain, split
from rlvr.rewards.verifiers.quantities import Quantity, read_quantity, split_unit

Algebra = Callable[[str, str], bool]

MAX_DEPTH = 20
_RELATION = re.compile(r"[<>]|\\(?:[lg]eq?|[lg]t|neq?|mid)(?![a-z])")
_NAME = re.compile(
    r"(?:[a-zA-Z]{1,3}|\\[a-zA-Z]+(?: ?[A-Z]{1,3})?|\\text\{[^{}]*\})(?:_\S+)?(?:\([\w, ]+\))?"
)
_TIME = re.compile(r"0?(\d{1,2}:\d\d(?::\d\d)?) ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_BASE = re.compile(r"([0-9A-F]+)(?:_\{?(\d+)\}?)?")
_OPTION = re.compile(r"(?:option |choice )?\(?([a-j])(?:\)|[).:] (?!.*(?:\bor\b|\([a-j]\))).*)?")
_LABELLED = re.compile(r"\\text\{ ?\([A-E]\) ?\} ?(.+)")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}((?:(?!\\begin).)*)\\end\{[pb]?matrix\}")
_COMMA = r"(?:, ?)?\b(?:and|or)\b|[,;]"


def is_right(answers: Sequence[str], reference: str, algebra: Algebra) -> bool:
    """Tell whether every answer is the reference, or they are its parts."""
    if len(answers) > 1 and same(", ".join(answers), reference, algebra):
        return True
    return bool(answers) and all(same(answer, reference, algebra) for answer in answers)


def same(answer: str, reference: str, algebra: Algebra, depth: int = 0) -> bool:
    """Compare by the first rule that applies to both."""

    def equal(ours: str, theirs: str) -> bool:
        return depth < MAX_DEPTH and same(ours, theirs, algebra, depth + 1)

    if not answer or not reference:
        return False
    if (verdict := _same_simple(answer, reference)) is not None:
        return verdict
    if labelled := _LABELLED.fullmatch(answer):
        return equal(labelled[1], reference)
    if _cells(reference) and (point := _as_point(answer)):
        return equal(point, reference)
    for compare in (_same_lists, _same_equations, _same_tuples):
        if (verdict := compare(answer, reference, equal)) is not None:
            return verdict
    (ours, our_unit), (theirs, their_unit) = split_unit(answer), split_unit(reference)
    factors = Quantity(Fraction(1), our_unit).readings(replace(Quantity(Fraction(1)), unit=their_unit))
    return any(
        algebra(ours if f == 1 else rf"({ours}) \cdot \frac{{{f.numerator}}}{{{f.denominator}}}", theirs)
        for f in factors
    )


def _same_simple(answer: str, reference: str) -> bool | None:
    """Compare numbers, times, options and words."""
    if (ours := read_quantity(answer)) and (theirs := read_quantity(reference)):
        return ours.equals(theirs)
    first, second = plain(answer), plain(reference)
    if re.sub(r"(?<!\d) | (?!\d)", "", first) == re.sub(r"(?<!\d) | (?!\d)", "", second):
        return True
    for pattern in (_TIME, _BASE):  # A suffix, pm or a base, may be left out but not changed.
        if (
            (a := pattern.fullmatch(first))
            and (b := pattern.fullmatch(second))
            and (pattern is _TIME or a[2] or b[2])
        ):
            return a[1] == b[1] and (not a[2] or not b[2] or a[2].lower() == b[2].lower())
    if re.fullmatch(r"\(?[A-J]\)?|\([a-j]\)", second) and (option := _OPTION.fullmatch(first.lower())):
        return option[1] == second.strip("()").lower()
    if (
        _WORDS.fullmatch(first)
        and _WORDS.fullmatch(second)
        and len(second) > 2
        and not re.search(_COMMA, second)
    ):
        return first.casefold().removeprefix("the ") == second.casefold().removeprefix("the ")
    return None


def _same_lists(answer: str, reference: str, equal: Algebra) -> bool | None:
    """Compare lists of solutions, sets and unions, in any order."""
    ours, theirs = _members(answer), _members(reference)
    if ours == [answer] and theirs == [reference]:
        ours, theirs = split(answer, r"\\cup\b"), split(reference, r"\\cup\b")
        if len(ours) == 1 or len(theirs) == 1:
            return None
    elif bool(_RELATION.search(answer)) != bool(_RELATION.search(reference)):
        return None  # Inequalities may describe intervals.
    if len(theirs) == 1:
        return all(equal(member, theirs[0]) for member in ours)
    if len(ours) != len(theirs):
        return False
    for member in ours:
        if (match := next((other for other in theirs if equal(member, other)), None)) is None:
            return False
        theirs.remove(match)
    return True


def _members(text: str) -> list[str]:
    """Return the members of a list or set, with both values of a plus-or-minus."""
    if read_quantity(text):
        return [text]
    if (inside := bracketed(text)) and inside[0] == "{}" and inside[1] and not _RELATION.search(text):
        text = inside[1]
    return [
        signed
        for member in split(text, _COMMA)
        for signed in (
            [member.replace(r"\pm", sign) for sign in "+-"] if member.count(r"\pm") == 1 else [member]
        )
    ]


def _same_equations(answer: str, reference: str, equal: Algebra) -> bool | None:
    """Let `x = 5` and `2 + 3 = 5` stand for 5, but no other equation for its right-hand side."""
    ours, theirs = (split(text, r"(?<![<>!])=|\\in\b") for text in (answer, reference))
    if len(ours) == len(theirs) == 1:
        rounded = split(answer, r"\\approx\b|≈")
        return equal(rounded[0], reference) if len(rounded) == 2 and rounded[0] else None
    if len(ours) > 1 and len(theirs) > 1:
        named = _NAME.fullmatch(ours[0]) and ours[0] == theirs[0]
        return equal(ours[-1], theirs[-1]) if named else None
    left = (ours if len(ours) > 1 else theirs)[0]
    is_value = _NAME.fullmatch(left) or re.fullmatch(r"\([a-z, ]+\)", left)
    is_sum = not re.search(r"(?<![a-zA-Z\\])[a-zA-Z](?![a-zA-Z])", left.replace(" x ", "*"))
    return bool(is_value or is_sum) and equal(ours[-1], theirs[-1])


def _same_tuples(answer: str, reference: str, equal: Algebra) -> bool | None:
    """Compare points, intervals and matrices, place by place."""
    ours, theirs = _cells(answer), _cells(reference)
    if ours and theirs:
        return ours[0] == theirs[0] and len(ours[1]) == len(theirs[1]) and all(map(equal, ours[1], theirs[1]))
    if (ours or theirs) and not re.search(
        rf"{_RELATION.pattern}|\\mathbb|matrix", reference if ours else answer
    ):
        return False
    return None


def _as_point(text: str) -> str | None:
    """Write `y = 3, x = 2` as (2, 3)."""
    pairs = sorted(split(member, "=") for member in split(text, _COMMA))
    names = {pair[0] for pair in pairs if len(pair) == 2 and re.fullmatch("[a-z]", pair[0])}
    return f"({', '.join(pair[1] for pair in pairs)})" if len(names) == len(pairs) > 1 else None


def _cells(text: str) -> tuple[str, list[str]] | None:
    """Return the shape and the entries of a tuple or matrix. A vector has the shape of a point."""
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&") for row in split(matrix[1], r"\\cr\b") if row]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        return "()" if is_vector else str(list(map(len, rows))), [cell for row in rows for cell in row]
    if (inside := bracketed(text)) and len(cells := split(inside[1], ",")) > 1:
        return inside[0], cells
    return None
