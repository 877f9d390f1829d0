"""Read the words after a number, such as "square feet" or "million dollars", as a unit."""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from rlvr.rewards.verifiers.latex import plain

MAX_CHARACTERS = 200
"""A longer text is not searched for a unit, since the pattern takes more than linear time."""

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
SMALL_NUMBERS = (
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
    "twenty",
)

# For each dimension, the names of a unit and its size. Sizes are text, so that they are read exactly.
_SIZES = {
    "length": {
        "mm millimeter millimetre": "0.001",
        "cm centimeter centimetre": "0.01",
        "m meter metre": "1",
        "km kilometer kilometre": "1000",
        "in inch inches": "0.0254",
        "ft foot feet": "0.3048",
        "yd yard": "0.9144",
        "mi mile": "1609.344",
    },
    "time": {
        "ms millisecond": "0.001",
        "s sec second": "1",
        "min minute": "60",
        "h hr hour": "3600",
        "day": "86400",
        "week": "604800",
        "month": "2629800",
        "yr year": "31557600",
    },
    "mass": {
        "mg milligram": "0.001",
        "g gram": "1",
        "kg kilogram": "1000",
        "oz ounce": "28.349523125",
        "lb pound": "453.59237",
    },
    "volume": {
        "ml milliliter millilitre": "0.001",
        "l liter litre": "1",
        "cup": "0.2365882365",
        "gal gallon": "3.785411784",
    },
    "money": {"cent": "0.01", "dollar usd euro": "1"},
    "angle": {"deg degree": "1", "rad radian": "57.29577951308232"},
}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3}
_POWER_AFTER = {"^2": 2, "squared": 2, "^3": 3, "cubed": 3}

_VALUE_AND_WORDS = re.compile(
    r"(?P<value>.*?[^a-zA-Z\\ ]|.*?\\pi)"
    # Words, in `\text{}` or not, each perhaps after a slash and before a power.
    r"(?P<words>(?>(?: ?/? ?(?:\\text\{[a-zA-Z /.'^23-]+\}|(?<![a-zA-Z\\])[a-zA-Z][a-zA-Z.'-]*+)"
    r"(?: ?\^[23])?)+))"
)
_UNIT_TOKEN = re.compile(r"[a-z]+|/|\^[23]")
_PERCENT = re.compile(r"\b(?:per cent|pct)\b")
# Words that change the value, and so must not be dropped as a unit: "5 or six", "2 thirds", "3 squared".
_NOT_A_UNIT = re.compile(
    r"\b(?:or|not|and|plus|minus|over|factorial|root|half|halves|thirds?|quarters|fourths?|fifths?|tenths?"
    rf"|at (?:least|most)|sin|cos|tan|log|exp|[xyz]+|abc|{'|'.join(SMALL_NUMBERS)})\b|^(?:squared|cubed)"
)


class NamedUnit(NamedTuple):
    """A unit that has a name of its own, such as a foot."""

    dimension: str
    size: Fraction


def _units_by_spelling() -> dict[str, NamedUnit]:
    """Index `_SIZES` by each name and its plural."""
    units = {}
    for dimension, sizes in _SIZES.items():
        for names, size in sizes.items():
            unit = NamedUnit(dimension, Fraction(size))
            for name in names.split():
                units[name] = unit
                if len(name) > 1:  # "ms" is not the plural of "m".
                    units[f"{name}s"] = unit
    return units


UNITS = _units_by_spelling()


@dataclass(frozen=True)
class Unit:
    """What the words after a number do to it. Words such as "apples" do nothing."""

    scale: int = 1
    """The factor of words such as "million"."""
    percent: bool = False
    dimensions: frozenset[tuple[str, int]] = frozenset()
    """Each dimension with its exponent. For km/h, length has 1 and time has -1."""
    size: Fraction = Fraction(1)
    """What it is worth in its dimensions' base units."""


NO_UNIT = Unit()
DEGREES = Unit(dimensions=frozenset({("angle", 1)}), size=UNITS["degree"].size)
RADIANS = Unit(dimensions=DEGREES.dimensions, size=UNITS["radian"].size)


def split_unit(text: str) -> tuple[str, Unit]:
    """Take a currency sign and trailing words off normalised maths. Letters that may be variables stay."""
    words = ["dollar"] if "\\$" in text else []
    text = text.replace("\\$", "").strip()

    match = _VALUE_AND_WORDS.fullmatch(text) if len(text) < MAX_CHARACTERS else None
    if match:
        spelled_out = plain(match["words"]).lower().replace("mph", "mi/h").replace("kph", "km/h")
        spelled_out = _PERCENT.sub("percent", spelled_out)
        tokens = _UNIT_TOKEN.findall(spelled_out)
        if _is_unit(match["words"], tokens) and not _NOT_A_UNIT.search(spelled_out):
            text = match["value"].strip()
            words += tokens
    return text, _read_unit(words)


def _is_unit(written: str, tokens: list[str]) -> bool:
    """Tell a unit from variables: "5 m", "5cm" and "5 apples" have one, but "5m" and "5 ab" are products."""
    if "\\text" in written:
        return True
    first = tokens[0] if tokens else ""
    follows_space = written.startswith(" ")
    if first in UNITS:
        return follows_space or len(first) > 1
    return follows_space and len(first) > 2


def _read_unit(words: list[str]) -> Unit:
    """Work out a unit such as "square feet", "km / h" or "million dollars"."""
    scale = 1
    for word in words:
        scale *= SCALES.get(word.removesuffix("s"), 1)

    dimensions: Counter[str] = Counter()
    size = Fraction(1)
    for name, exponent in _factors(words):
        dimensions[UNITS[name].dimension] += exponent
        size *= UNITS[name].size ** exponent
    return Unit(scale, "percent" in words, frozenset(dimensions.items()), size)


def _factors(words: list[str]) -> list[tuple[str, int]]:
    """List the named units among words, each with its exponent: for "m / s ^2", m has 1 and s has -2."""
    factors: list[tuple[str, int]] = []
    sign = 1
    power = 1
    for index, word in enumerate(words):
        if word in ("/", "per"):
            sign = -1
        elif word in _POWER_BEFORE:
            power = _POWER_BEFORE[word]
        elif word in _POWER_AFTER and factors:
            name, exponent = factors[-1]
            factors[-1] = (name, exponent * _POWER_AFTER[word])
        elif word in UNITS:
            is_preposition = word == "in" and index + 1 < len(words)
            is_repeat = (word, 1) in factors
            if not is_preposition and not is_repeat:
                factors.append((word, sign * power))
                power = 1
    return factors
