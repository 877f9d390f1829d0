"""Spell maths in one way, and take it apart at its brackets. Nothing here evaluates anything."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|exp|ln|log|max|min"
"""A pattern for the functions that have a backslash in LaTeX, and none in plain text."""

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
        "≠": r"\ne ",
        "∀": r"\forall ",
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
    # A comma in braces is a decimal point where it cannot group thousands: "0{,}125" and "3{,}14".
    (r"(?<=\d) ?\{ ?, ?\} ?(?=\d)", "{,}"),
    (r"(?:(?<=(?<!\d)0)|(?<=\d{4}))\{,\}(?=\d)|(?<=\d)\{,\}(?=\d)(?!\d{3}(?!\d))", "."),
    # Thousands separators: "1{,}080" and "1\,250".
    (r"(?<=\d)(?:,\\! *|\{,\}|\\[, ])(?=\d{3}(?!\d))", ""),
    # Sizes, delimiters of maths, quotation marks and spacing.
    (r"\\(?:left|right|middle|[bB]igg?[lrm]?)(?![a-zA-Z])\.?|\\(?:displaystyle|!)|\\[()\[\]]|[`“”]", ""),
    (r'^"(.*)"\.?$', r"\1"),
    (r"\\[,;: ]|\\q?quad\b", " "),
    # "2**3" is a power. Other double stars, and single ones at either end, are Markdown.
    (r"(?<=[\w)])\*\*(?=-?[\d(]|[knx]\b)", "^"),
    (r"\*\*|^\s*\*|\*\s*$", ""),
    # Synonyms and fonts.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\(?:mid|[lr]?vert)(?![a-zA-Z])", "|"),
    (r"\\colon(?![a-zA-Z])", ":"),
    (r"\\le(?:qslant|qq?)(?![a-zA-Z])|<=|[⩽≦]", r"\\le "),
    (r"\\ge(?:qslant|qq?)(?![a-zA-Z])|>=|[⩾≧]", r"\\ge "),
    (r"(?<=[\d)])!=", "! ="),  # A factorial.
    (r"\\neq(?![a-zA-Z])|\\not ?=|!=", r"\\ne "),
    # The colon of a set, which a condition follows, is no ratio.
    (r"(\\\{[^|:]*):(?=[^:]*(?:[<>=]|\\(?:in|[lgn]e)\b))", r"\1|"),
    # A matrix may be an array in brackets.
    (
        r"[(\[] *\\begin\{(?:array\}\{[lcr ]*|[pb]?matrix)\}((?:(?!\\begin|\\end).)*)\\end\{\w+\} *[)\]]",
        r"\\begin{pmatrix}\1\\end{pmatrix}",
    ),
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
    # Plain text becomes LaTeX. Without brackets, "min" and "sec" are units.
    (rf"\\(?:text|operatorname)\{{ ?({FUNCTIONS}|abs) ?\}} ?(?=\()", r" \1"),
    (r"(?<![a-zA-Z])a(?=(?:sin|cos|tan)\()", "arc"),
    (r"(?<![\\a-zA-Z])log(2|10)(?=\()", r"log_{\1}"),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?=(?:\^\d)?\()", r"\\\1"),
    (r"(?<![\\a-zA-Z])(sin|cos|tan|cot|ln|log)(?= ?[\d(^_\\]| [a-z]\b|x\b)", r"\\\1 "),
    (r"(?<![\\a-zA-Z])(pi\b|sqrt)", r"\\\1"),
    # A root always has braces. An exponent or an index has them only around several characters.
    (r"\\sqrt (\d+)|\\sqrt\s*(\w)", r"\\sqrt{\1\2}"),
    (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"([_^])\{(\w)\}", r"\1\2"),
    (r"\s+", " "),
    # The degrees in "\sin 30^\circ" are no unit of the whole.
    (
        r"(\\(?:sin|cos|tan|cot|sec|csc) ?(?:\^\d)?[ ({]*)([\d.]+) \\text\{degrees\}",
        r"\1(\\frac{\2\\pi}{180})",
    ),
]
_COMPILED_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]

_ARGUMENT = r"(\{[^{}]*\}|\\[a-zA-Z]+|[^\s{}\\])"
_FRACTION = re.compile(rf"\\frac\s*{_ARGUMENT}\s*{_ARGUMENT}")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_BEFORE_FRACTION_CHARACTER = re.compile("(?=[¼-¾⅐-⅞])")
_DOUBLED_BACKSLASH = re.compile(r"\\\\(?=[a-zA-Z]{2})")
_PARENTHESIS = re.compile(r"(?:(?P<call>\\sqrt|\^|(?<![\\a-zA-Z])abs) ?)?\(|\)")
_CALLS = {r"\sqrt": (r"\sqrt{", "}"), "^": ("^{", "}"), "abs": ("|", "|"), None: ("(", ")")}
_SET_BUILDER = re.compile(
    r"(?P<variable>[a-zA-Z]|\\[a-z]+)(?: ?\\in ?(?P<domain>[^|:]+?))? ?[|:] ?(?P<condition>.*[<>=\\].*)"
)
_DOLLAR = re.compile(r"(?<!\\)\$")
_OTHER_CURRENCY = re.compile("[€£¥₹]")
_BRACKET = r"(?P<open>\\begin\b|\\langle\b|[(\[{])|(?P<close>\\end\b|\\rangle\b|[)\]}])"
_IN_BRACKETS = re.compile(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])")


class Bracketed(NamedTuple):
    """A text that is all inside one pair of brackets."""

    brackets: str
    """The pair, such as `()`, `[)` or `{}`."""
    content: str


class SetBuilder(NamedTuple):
    r"""A set that is given by a condition, as in `\{x \in \mathbb{Z} | x > 2\}`."""

    variable: str
    domain: str | None
    condition: str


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

    # Outside a matrix, "\\frac" has been escaped once too often.
    if r"\begin" not in text:
        text = _DOUBLED_BACKSLASH.sub(r"\\", text)

    for pattern, replacement in _COMPILED_REWRITES:
        text = pattern.sub(replacement, text)
    return _brace_fractions(_rewrite_calls(text)).strip().rstrip(".,;: ")


def _rewrite_calls(text: str) -> str:
    """Give `sqrt(...)`, `abs(...)` and `^(...)` the brackets that they have in LaTeX, however they nest."""
    closings: list[str] = []

    def rewrite(parenthesis: re.Match[str]) -> str:
        if parenthesis[0] == ")":
            return closings.pop() if closings else ")"
        opening, closing = _CALLS[parenthesis["call"]]
        closings.append(closing)
        return opening

    return _PARENTHESIS.sub(rewrite, text)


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


def set_builder(text: str) -> SetBuilder | None:
    """Take apart a set that is given by a condition, or return None if the text is no such set."""
    inside = bracketed(text)
    if not inside or inside.brackets != "{}":
        return None
    match = _SET_BUILDER.fullmatch(inside.content)
    return SetBuilder(*match.groups()) if match else None
