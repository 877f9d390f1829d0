"""Spell maths in one way, and take it apart at its brackets. Nothing here evaluates anything."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{UNION}": r"\cup ",
        "\N{FRACTION SLASH}": "/",
        "·": r"\cdot ",
        "÷": "/",
        "±": r"\pm ",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "°": r"^\circ ",
        "~": " ",
    }
)
_MONEY_SUFFIXES = {"K": "thousand", "M": "million", "B": "billion"}


def _spell_out_suffix(price: re.Match[str]) -> str:
    """Write the letter after an amount of money as a word."""
    amount, suffix = price.groups()
    return f"{amount} {_MONEY_SUFFIXES[suffix.upper()]}"


# The order matters: each pattern sees what those before it have left.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # A matrix's line break gets a name, so that its second backslash cannot start a command.
    (r"\\\\(?:\[\d+\w\w\])?", r" \\cr "),
    # Thousands separators: "1{,}080" and "1\,250".
    (r"(?<=\d)(?:,\\! *|\{,\}|\\[, ])(?=\d{3}(?!\d))", ""),
    # Sizes, delimiters of maths, and spacing.
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\(?:displaystyle|!)|\\[()\[\]]|`", ""),
    (r"\\[,;: ]|\\q?quad\b", " "),
    # "2**3" is a power. Other double stars, and single ones at either end, are Markdown.
    (r"(?<=[\w)])\*\*(?=[\d(])", "^"),
    (r"\*\*|^\s*\*|\*\s*$", ""),
    # Synonyms and fonts.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal)|mbox|mathrm)\s*\{", r"\\text{"),
    (r"\\(?:boxed|fbox|math(?:bf|it|sf)|boldsymbol|bm|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    # What is set as text, but is maths: no letters, e, i, "or", "and", or a number and its unit.
    (r"\\text\{\s*([^a-zA-Z{}]*|[ei]|or|and)\s*\}", r" \1 "),
    (r"\\text\{\s*(\\?\$?-?\d[^{}]*)\}", r" \1 "),
    # "12th" is 12.
    (r"(?<=\d)(?:\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}*|st|nd|rd|th)$", ""),
    # Units become words: "$1.2M", degrees and percent.
    (r"(\\\$[\d.,]+) ?([kKMB])\b", _spell_out_suffix),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", r" \\text{degrees}"),
    (r"\\?%", r" \\text{percent}"),
    # Plain text becomes LaTeX: "sqrt(2)" and "pi".
    (r"\\sqrt\s*\(([^()]*)\)|\\sqrt (\d+)|(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1\2\3}"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    # A root always has braces. An exponent or an index has them only around several characters.
    (r"\\sqrt\s*(\w)", r"\\sqrt{\1}"),
    (r"\^(\d{2,})", r"^{\1}"),
    (r"([_^])\{(\w)\}", r"\1\2"),
    (r"\s+", " "),
]
_COMPILED_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]

_ARGUMENT = r"(\{[^{}]*\}|\\[a-zA-Z]+|[^\s{}\\])"
_FRACTION = re.compile(rf"\\frac\s*{_ARGUMENT}\s*{_ARGUMENT}")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_BEFORE_FRACTION_CHARACTER = re.compile("(?=[¼-¾⅐-⅞])")
_DOLLAR = re.compile(r"(?<!\\)\$")
_OTHER_CURRENCY = re.compile("[€£¥₹]")
_BRACKET = r"(?P<open>\\begin\b|\\langle\b|[(\[{])|(?P<close>\\end\b|\\rangle\b|[)\]}])"
_IN_BRACKETS = re.compile(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])")


class Bracketed(NamedTuple):
    """A text that is all inside one pair of brackets."""

    brackets: str
    """The pair, such as `()`, `[)` or `{}`."""
    content: str


def normalise(text: str) -> str:
    r"""Remove what only changes the look. Words stay in `\text{}`, and a currency sign becomes `\$`."""
    # NFKC alone would turn "2³" into 23, and "1½" into 11/2.
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text)
    text = _BEFORE_FRACTION_CHARACTER.sub(" ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)

    # One dollar sign is money. Several are delimiters of maths.
    is_money = len(_DOLLAR.findall(text)) == 1
    text = _DOLLAR.sub(r"\\$" if is_money else "", text)
    text = _OTHER_CURRENCY.sub(r"\\$", text)

    for pattern, replacement in _COMPILED_REWRITES:
        text = pattern.sub(replacement, text)
    return _brace_fractions(text).strip().rstrip(".,;: ")


def _brace_fractions(text: str) -> str:
    r"""Put braces around the arguments of every fraction: `\frac12` becomes `\frac{1}{2}`."""
    return _FRACTION.sub(_with_braces, text)


def _with_braces(fraction: re.Match[str]) -> str:
    """Write one fraction with braces, and any in its arguments too."""
    numerator = _brace_fractions(fraction[1].strip("{}"))
    denominator = _brace_fractions(fraction[2].strip("{}"))
    return r"\frac{" + numerator + "}{" + denominator + "}"


def plain(text: str) -> str:
    r"""Take words out of their `\text{}`."""
    text = re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text)
    return " ".join(text.split())


def split(text: str, separator: str) -> list[str]:
    """Split at the regular expression `separator`, but not inside brackets."""
    parts = []
    depth = 0
    start = 0
    for match in re.finditer(f"{_BRACKET}|{separator}", text):
        if match["open"]:
            depth += 1
        elif match["close"]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    parts.append(text[start:].strip())
    return parts


def bracketed(text: str) -> Bracketed | None:
    """Take off the pair of brackets around the whole of a text, or return None if there is no such pair."""
    match = _IN_BRACKETS.fullmatch(text)
    if not match:
        return None
    opening, content, closing = match.groups()

    depth = 0
    for bracket in re.finditer(_BRACKET, content):
        depth += 1 if bracket["open"] else -1
        if depth < 0:
            return None  # The first bracket closes early, as in "(a)(b)".

    brackets = (opening + closing).replace(r"\langle", "(").replace(r"\rangle", ")")
    return Bracketed(brackets.replace("\\", ""), content.strip())
