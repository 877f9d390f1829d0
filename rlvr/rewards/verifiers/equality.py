"""Decide whether two pieces of normalised maths are the same answer.

Numbers, words, times, lists, tuples and matrices are compared here. What is left is for the caller's algebra.
Each rule, named `_same_*`, returns None if it does not apply, and the next one is then tried.
"""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from rlvr.rewards.verifiers.latex import bracketed, plain, set_builder, split
from rlvr.rewards.verifiers.quantities import Quantity, read_as_one_number, read_quantity
from rlvr.rewards.verifiers.units import DEGREES, NO_UNIT, RADIANS, split_unit

Compare = Callable[[str, str], bool]
"""Tells whether an answer, its first argument, equals a reference."""

MAX_DEPTH = 20
"""Answers that are nested more deeply are wrong."""

_RELATION = re.compile(r"[<>]|\\(?:[lg][et]|ne)(?![a-z])")
# "\forall t > 0," before a statement, or "for all t > 0" after it. Neither may hide a second solution.
_FOR_ALL = r"(?:\\forall|(?:\\text\{ ?)?\b[fF]or (?:all|every|any)\b(?: ?\})?)"
_QUANTIFIER = re.compile(
    rf"^{_FOR_ALL}(?P<before>(?: ?[a-z],(?= ?[a-z] ?[,<>\\]))*[^,:=]*)[,:]"
    rf"|,? ?{_FOR_ALL}(?P<after>(?:(?!\bor\b)[^=])*)$"
)
# What a value may be called: "x", "AB", "\angle ABC", "a_1" or "f(x)".
_NAME = re.compile(
    r"(?:[a-zA-Z]{1,3}|\\[a-zA-Z]+(?: ?[A-Z]{1,3})?|\\text\{[^{}]*\})"
    r"(?:_\{[^{}]*\}|_\S+)?(?:\([\w, ]+\))?"
)
_VARIABLE = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z](?![a-zA-Z])")
# "4:30 pm"
_TIME = re.compile(r"0?(?P<value>\d{1,2}:\d\d(?::\d\d)?) ?(?:(?P<suffix>[ap])\.? ?m\.?)?", re.IGNORECASE)
# "1011_2"
_IN_BASE = re.compile(r"(?P<value>[0-9A-F]+)(?:_\{?(?P<suffix>\d+)\}?)?")
_OPTION_REFERENCE = re.compile(r"\(?[A-J]\)?|\([a-j]\)")
# "option (b)" or "b) twelve", but not "(b) or (c)".
_OPTION_ANSWER = re.compile(
    r"(?:option |choice )?\(?(?P<letter>[a-j])(?:\)|[).:] (?!.*(?:\bor\b|\([a-j]\))).*)?"
)
# "\text{(D)} 12", as answers to the AMC are written.
_OPTION_AND_VALUE = re.compile(r"\\text\{ ?\([A-E]\) ?\} ?(?P<value>.+)")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}(?P<body>(?:(?!\\begin).)*)\\end\{[pb]?matrix\}")
# What may equal a tuple without looking like one: "x < 2", "\mathbb{R}" or a multiple of a matrix.
_MAY_EQUAL_A_TUPLE = re.compile(rf"{_RELATION.pattern}|\\mathbb|\\in\b|matrix")
# A space between two digits matters: "1 2" is not 12.
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")

_LIST_SEPARATOR = r"(?:, ?)?\b(?:and|or)\b|[,;]"
_EQUALS = r"=|\\in\b"
_UNION = r"\\cup\b"


class _Tuple(NamedTuple):
    """A point, an interval, a vector or a matrix."""

    shape: str
    """Its brackets, or for a matrix the lengths of its rows."""
    entries: list[str]


def is_right(answers: Sequence[str], reference: str, algebra: Compare) -> bool:
    """Tell whether every answer is the reference, or the answers together are its parts.

    Args:
        answers: The normalised answers that a reply gives. With none, it is wrong.
        reference: One normalised answer that is accepted.
        algebra: Compares the expressions that no rule here decides.
    """
    if not answers:
        return False
    if len(answers) > 1 and same(", ".join(answers), reference, algebra):
        return True
    return all(same(answer, reference, algebra) for answer in answers)


def same(answer: str, reference: str, algebra: Compare, depth: int = 0) -> bool:
    """Compare by the first rule that applies to both."""

    def same_part(answer_part: str, reference_part: str) -> bool:
        return depth < MAX_DEPTH and same(answer_part, reference_part, algebra, depth + 1)

    if not answer or not reference:
        return False
    verdict = _same_scalars(answer, reference)
    if verdict is not None:
        return verdict

    option = _OPTION_AND_VALUE.fullmatch(answer)
    if option:
        return same_part(option["value"], reference)

    for rule in (_same_quantified, _same_points, _same_lists, _same_equations, _same_tuples):
        verdict = rule(answer, reference, same_part)
        if verdict is not None:
            return verdict
    return _ask_algebra(answer, reference, algebra)


def expressions(text: str, depth: int = 0) -> list[str]:
    """Take a reference apart as `same` does, and return the parts that only algebra can compare."""
    scalars = (_TIME, _IN_BASE, _OPTION_REFERENCE, _WORDS)
    if not text or read_as_one_number(text) or any(scalar.fullmatch(plain(text)) for scalar in scalars):
        return []

    text = _QUANTIFIER.sub("", text).strip()
    name, *values = split(text, _EQUALS)
    entries = _read_tuple(text)
    parts = _members(text)
    if parts == [text] and values and _NAME.fullmatch(name):
        parts = values[-1:]
    elif parts == [text] and entries:
        parts = entries.entries

    if parts == [text] or depth == MAX_DEPTH:
        return [split_unit(text)[0]]
    return [expression for part in parts for expression in expressions(part, depth + 1)]


def _ask_algebra(answer: str, reference: str, algebra: Compare) -> bool:
    """Compare two expressions, with the answer converted to the reference's unit."""
    answer, answer_unit = split_unit(answer)
    reference, reference_unit = split_unit(reference)

    for factor in Quantity(Fraction(1), answer_unit).values_in(reference_unit):
        converted = answer
        if factor != 1:
            converted = rf"({answer}) \cdot \frac{{{factor.numerator}}}{{{factor.denominator}}}"
        if algebra(converted, reference):
            return True

    # An angle without a unit may be in radians. No fraction converts those exactly.
    if answer_unit == DEGREES and reference_unit in (NO_UNIT, RADIANS):
        return algebra(rf"({answer}) \cdot \frac{{\pi}}{{180}}", reference)
    if reference_unit == DEGREES and answer_unit in (NO_UNIT, RADIANS):
        return algebra(answer, rf"({reference}) \cdot \frac{{\pi}}{{180}}")
    return False


def _same_scalars(answer: str, reference: str) -> bool | None:
    """Compare numbers, times, options and words."""
    answer_quantity = read_as_one_number(answer)
    reference_quantity = answer_quantity and read_as_one_number(reference)
    if answer_quantity and reference_quantity:
        # "2,5" is a decimal beside a plain number. Beside "5,2" it is a list.
        may_be_lists = "," in answer and not read_quantity(answer) and not read_quantity(reference)
        if not may_be_lists:
            return answer_quantity.equals(reference_quantity)

    answer = plain(answer)
    reference = plain(reference)
    if _IDLE_SPACE.sub("", answer) == _IDLE_SPACE.sub("", reference):
        return True

    for rule in (_same_times, _same_in_base, _same_options, _same_words):
        verdict = rule(answer, reference)
        if verdict is not None:
            return verdict
    return None


def _same_times(answer: str, reference: str) -> bool | None:
    """Compare times of day."""
    answer_time = _TIME.fullmatch(answer)
    reference_time = _TIME.fullmatch(reference)
    if not answer_time or not reference_time:
        return None
    return _values_and_suffixes_agree(answer_time, reference_time)


def _same_in_base(answer: str, reference: str) -> bool | None:
    """Compare numbers of which at least one names its base."""
    answer_number = _IN_BASE.fullmatch(answer)
    reference_number = _IN_BASE.fullmatch(reference)
    if not answer_number or not reference_number:
        return None
    if not answer_number["suffix"] and not reference_number["suffix"]:
        return None
    return _values_and_suffixes_agree(answer_number, reference_number)


def _values_and_suffixes_agree(answer: re.Match[str], reference: re.Match[str]) -> bool:
    """Compare two values whose suffix, "pm" or a base, may be left out but not changed."""
    if answer["value"] != reference["value"]:
        return False
    if not answer["suffix"] or not reference["suffix"]:
        return True
    return answer["suffix"].lower() == reference["suffix"].lower()


def _same_options(answer: str, reference: str) -> bool | None:
    """Compare the letters of a multiple choice."""
    if not _OPTION_REFERENCE.fullmatch(reference):
        return None
    option = _OPTION_ANSWER.fullmatch(answer.lower())
    if not option:
        return None
    return option["letter"] == reference.strip("()").lower()


def _same_words(answer: str, reference: str) -> bool | None:
    """Compare words as text. To algebra they are products, and "odd" would equal "dod"."""
    if not _WORDS.fullmatch(answer) or not _WORDS.fullmatch(reference):
        return None
    may_be_product = len(reference) <= 2
    if may_be_product or re.search(_LIST_SEPARATOR, reference):
        return None
    return answer.casefold().removeprefix("the ") == reference.casefold().removeprefix("the ")


def _same_quantified(answer: str, reference: str, same_part: Compare) -> bool | None:
    """Compare statements that hold "for all" of something. That may be left out, but not changed."""
    quantifiers = [_QUANTIFIER.search(text) for text in (answer, reference)]
    if not any(quantifiers):
        return None

    ranges = [(found["before"] or found["after"] or "").strip() for found in quantifiers if found]
    bounds = [text for text in ranges if _RELATION.search(text)]
    if len(bounds) == 2 and not same_part(bounds[0], bounds[1]):
        return False
    return same_part(_QUANTIFIER.sub("", answer).strip(), _QUANTIFIER.sub("", reference).strip())


def _same_points(answer: str, reference: str, same_part: Compare) -> bool | None:
    """Compare points of which one is written coordinate by coordinate."""
    given = _in_the_form_of(reference, answer)
    if given:
        return same_part(given, reference)
    expected = _in_the_form_of(answer, reference)
    return same_part(answer, expected) if expected else None


def _in_the_form_of(other: str, text: str) -> str | None:
    """Write `x = 2, y = 3` as `(2, 3)` beside a point, and `(x, y) = (2, 3)` as the former beside a list."""
    members = _members(other)
    if all(map(_read_tuple, members)):
        return _as_points(text)

    names, *values = map(_read_tuple, split(text, "="))
    if len(members) == 1 or not names or len(values) != 1 or not values[0]:
        return None
    if len(names.entries) != len(values[0].entries):
        return None
    return ", ".join(map("{} = {}".format, names.entries, values[0].entries))


def _same_lists(answer: str, reference: str, same_part: Compare) -> bool | None:
    """Compare lists of solutions, sets and unions, in any order."""
    given = _members(answer)
    expected = _members(reference)
    if given == [answer] and expected == [reference]:
        given = split(answer, _UNION)
        expected = split(reference, _UNION)
        if len(given) == 1 or len(expected) == 1:
            return None
    elif _has_condition(answer) != _has_condition(reference):
        return None  # Inequalities may describe intervals.
    if _has_condition(answer):
        # "1 < x < 5" is two inequalities in one, and between inequalities "and" is not "or".
        mixes_connectives = {"and", "or"} <= set(f"{answer} {reference}".split())
        if len(given) != len(expected) or mixes_connectives:
            return None

    if len(given) < len(expected):
        return False

    unmatched = list(expected)
    for member in given:  # One that is given twice does no harm.
        partner = next((other for other in unmatched if same_part(member, other)), None)
        if partner is not None:
            unmatched.remove(partner)
        elif not any(same_part(member, other) for other in expected if other not in unmatched):
            return False
    return not unmatched


def _has_condition(text: str) -> bool:
    """Tell whether a text has an inequality, or is a set that is given by a condition."""
    return bool(_RELATION.search(text) or set_builder(text))


def _members(text: str) -> list[str]:
    """Return the members of a list or set, with both values of a plus-or-minus."""
    if read_quantity(text):
        return [text]  # The comma of "1,080" separates nothing.
    inside = bracketed(text)
    if inside and inside.brackets == "{}" and inside.content and not _has_condition(text):
        text = inside.content

    members = []
    for member in split(text, _LIST_SEPARATOR):
        if member.count(r"\pm") == 1:
            members.append(member.replace(r"\pm", "+"))
            members.append(member.replace(r"\pm", "-"))
        else:
            members.append(member)
    return members


def _same_equations(answer: str, reference: str, same_part: Compare) -> bool | None:
    """Let `x = 5` and `2 + 3 = 5` stand for 5, but no other equation for its right-hand side."""
    answer_sides = split(answer, _EQUALS)
    reference_sides = split(reference, _EQUALS)
    answer_is_equation = len(answer_sides) > 1
    reference_is_equation = len(reference_sides) > 1

    if not answer_is_equation and not reference_is_equation:
        # Of "\sqrt{2} \approx 1.41", the exact value counts. "x \approx 11" has only the other.
        exact, *rounded = split(answer, r"\\approx(?![a-z])|≈")
        if len(rounded) != 1:
            return None
        is_name = not exact or (_NAME.fullmatch(exact) and exact not in ("e", r"\pi"))
        return same_part(rounded[0] if is_name else exact, reference)

    if answer_is_equation and reference_is_equation:
        if _NAME.fullmatch(answer_sides[0]) and answer_sides[0] == reference_sides[0]:
            return same_part(answer_sides[-1], reference_sides[-1])
        return None

    left, *_, right = answer_sides if answer_is_equation else reference_sides
    if _RELATION.search(left) and len(_members(left)) > 1:
        return None  # "x < 1 or x = 2" describes a set.
    names = _read_tuple(left)
    is_name = all(map(_NAME.fullmatch, names.entries if names else [left]))
    # In "7 = 2a + c" the variables make it an equation to solve. The imaginary unit and e are none.
    variables = _VARIABLE.findall(f"{left.replace(' x ', '*')} = {split_unit(right)[0]}")
    is_arithmetic = set(variables) <= {"e", "i"}
    if not is_name and not is_arithmetic:
        return False
    return same_part(answer_sides[-1], reference_sides[-1])


def _same_tuples(answer: str, reference: str, same_part: Compare) -> bool | None:
    """Compare points, intervals and matrices, entry by entry."""
    given = _read_tuple(answer)
    expected = _read_tuple(reference)
    if not given and not expected:
        return None
    if not given or not expected:
        other = reference if given else answer
        return None if _MAY_EQUAL_A_TUPLE.search(other) else False

    if given.shape != expected.shape or len(given.entries) != len(expected.entries):
        return False
    return all(map(same_part, given.entries, expected.entries))


def _as_points(text: str) -> str | None:
    """Write `y = 3, x = 2` as `(2, 3)`, or return None if the text is no such list. It may have several."""
    points: list[dict[str, str]] = [{}]
    for member in split(text, _LIST_SEPARATOR):
        sides = split(member, "=")
        if len(sides) != 2:
            return None
        name, value = sides
        if not re.fullmatch("[a-z]", name):
            return None
        if name in points[-1]:
            points.append({})
        points[-1][name] = value

    names = sorted(points[0])
    if len(names) < 2 or any(sorted(point) != names for point in points):
        return None
    return ", ".join(f"({', '.join(point[name] for name in names)})" for point in points)


def _read_tuple(text: str) -> _Tuple | None:
    """Read a tuple or a matrix, or return None if the text is neither. A vector has the shape of a point."""
    matrix = _MATRIX.fullmatch(text)
    if matrix:
        rows = [split(row, "&") for row in split(matrix["body"], r"\\cr\b") if row]
        row_lengths = [len(row) for row in rows]
        is_vector = len(rows) == 1 or all(length == 1 for length in row_lengths)
        shape = "()" if is_vector else str(row_lengths)
        return _Tuple(shape, [entry for row in rows for entry in row])

    inside = bracketed(text)
    if not inside or set_builder(text):
        return None
    entries = split(inside.content, ";" if ";" in inside.content else ",")
    return _Tuple(inside.brackets, entries) if len(entries) > 1 else None
