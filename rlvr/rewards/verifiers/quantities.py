"""Read numbers as people write them, with their units, and compare them exactly."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from rlvr.rewards.verifiers.latex import plain
from rlvr.rewards.verifiers.units import NO_UNIT, SMALL_NUMBERS, Unit, split_unit

ROUNDED_DIGITS = 6
"""A decimal with this many significant digits may stand for a number whose digits never end."""
FLOAT_DIGITS = 15
"""A decimal may have been printed from a float, whose further digits are noise."""

_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")

# "1,080", "1 080" or "1080".
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d*)?|\.\d+)"
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:"
    # A decimal, perhaps with digits that repeat: "0.1\overline{6}",
    rf"(?P<decimal>{_DECIMAL})(?:\\(?:overline|bar)\{{(?P<period>\d+)\}})?"
    # and perhaps with a power of ten: "6.02e23" or "6.02 \times 10^{23}".
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*]) ?10\^\{?)(?P<exponent>[-+]?\d{1,3})\}?)?"
    # Or a fraction, perhaps after a whole number: "3/4" or "2\frac{1}{4}".
    r"|(?:(?P<whole>\d+)(?: |(?=\\)))?"
    rf"(?P<latex>\\frac\{{)?(?P<numerator>-?{_DECIMAL})(?(latex)\}}\{{| ?/ ?)"
    rf"(?P<denominator>-?{_DECIMAL})(?(latex)\}}))"
)
# "3,14" or "1.234,5", with any sign and unit.
_DECIMAL_COMMA = re.compile(r"(\D*)(\d+|[1-9]\d{0,2}(?:\.\d{3})+),(\d+\D*)")


def _numbers_by_name() -> dict[str, Fraction]:
    """Name the whole numbers below 100, and the commonest fractions."""
    numbers = {"one half": Fraction(1, 2), "one third": Fraction(1, 3), "one quarter": Fraction(1, 4)}
    for number, name in enumerate(SMALL_NUMBERS):
        numbers[name] = Fraction(number)
    for tens, name in enumerate(_TENS, start=2):
        numbers[name] = Fraction(10 * tens)
        for ones in range(1, 10):
            numbers[f"{name} {SMALL_NUMBERS[ones]}"] = Fraction(10 * tens + ones)
    return numbers


_NUMBERS_BY_NAME = _numbers_by_name()


@dataclass(frozen=True)
class Quantity:
    """A number and its unit."""

    number: Fraction
    unit: Unit = NO_UNIT
    rounding: Fraction = Fraction(0)
    """How far a long decimal may be from the number that it stands for."""

    def values_in(self, unit: Unit) -> list[Fraction]:
        """Return what this may be worth in another unit.

        Returns:
            Mostly one value. There is none if the dimensions differ, and a percentage may have two.
        """
        value = self.number * self.unit.scale / unit.scale
        if self.unit.dimensions and unit.dimensions:
            if self.unit.dimensions != unit.dimensions:
                return []
            return [value * self.unit.size / unit.size]

        # A dimension that only one side names is taken as meant by both, unless the other says percent.
        if self.unit.percent == unit.percent:
            return [value]
        if self.unit.dimensions or unit.dimensions:
            return []

        # 25% is 0.25, and answers "what percentage?" with 25. But 0.5% must not pass for a half.
        converted = value / 100 if self.unit.percent else value * 100
        if abs(value) >= 1:
            return [converted, value]
        return [converted]

    def equals(self, other: "Quantity") -> bool:
        """Compare exactly, but for a long decimal against a fraction whose digits never end."""
        tolerance = Fraction(0)
        if _has_endless_digits(other.number):
            tolerance += self.rounding
        if _has_endless_digits(self.number):
            tolerance += other.rounding
        return any(abs(value - other.number) <= tolerance for value in self.values_in(other.unit))


def read_quantity(text: str) -> Quantity | None:
    """Read normalised maths that is one number, with or without a unit. Anything else gives None."""
    if not text.startswith("-"):  # Only a hyphen inside a name, as in "twenty-five", may be dropped.
        name = plain(text).lower().replace("-", " ")
        if name in _NUMBERS_BY_NAME:
            return Quantity(_NUMBERS_BY_NAME[name])

    text, unit = split_unit(text)
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    sign = -1 if match["sign"] == "-" else 1

    if match["decimal"]:
        number, rounding = _read_decimal(match)
        return Quantity(sign * number, unit, rounding)

    number = _read_fraction(match)
    if number is None:
        return None
    return Quantity(sign * number, unit)


def read_as_one_number(text: str) -> Quantity | None:
    """Read maths that is known to be no list. A comma that cannot group thousands is then a decimal point."""
    quantity = read_quantity(text)
    match = _DECIMAL_COMMA.fullmatch(text)
    if quantity or not match:
        return quantity
    sign, whole, rest = match.groups()
    return read_quantity(f"{sign}{whole.replace('.', '')}.{rest}")


def _read_decimal(match: re.Match[str]) -> tuple[Fraction, Fraction]:
    """Return the value of a decimal that `_NUMBER` matched, without its sign, and its `rounding`."""
    number = _read_digits(match["decimal"])
    places = len(match["decimal"].partition(".")[2])
    rounding = Fraction(0)

    period = match["period"]
    if period:
        number += _read_digits(period) / (10 ** len(period) - 1) / 10**places
    elif places > 1 and number * 10**places >= 10 ** (ROUNDED_DIGITS - 1):
        half_of_last_place = Fraction(1, 2 * 10**places)
        rounding = max(half_of_last_place, number / 10**FLOAT_DIGITS)

    power = Fraction(10) ** int(match["exponent"] or 0)
    return number * power, rounding * power


def _read_fraction(match: re.Match[str]) -> Fraction | None:
    """Return the value of a fraction that `_NUMBER` matched, without its sign, or None if it has none."""
    numerator = _read_digits(match["numerator"])
    denominator = _read_digits(match["denominator"])
    if denominator == 0:
        return None
    if not match["whole"]:
        return numerator / denominator

    # Only a proper fraction makes a mixed number. With any other, it may be a product.
    if not 0 < numerator < denominator:
        return None
    return _read_digits(match["whole"]) + numerator / denominator


def _read_digits(digits: str) -> Fraction:
    """Read a decimal with thousands separators."""
    return Fraction(Decimal(digits.replace(",", "").replace(" ", "")))


def _has_endless_digits(number: Fraction) -> bool:
    """Tell whether a number's decimal digits go on for ever: its denominator divides no power of ten."""
    denominator = number.denominator
    return pow(10, denominator.bit_length(), denominator) != 0
