"""Spell maths in one way, and take it apart at its brackets. Nothing here evaluates anything."""

import re
import unicodedata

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
_SUFFIXES = {"K": "thousand", "M": "million", "B": "billion"}
_ARGUMENT = r"(\{[^{}]*\}|\\[a-zA-Z]+|[^\s{}\\])"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?:\[\d+\w\w\])?", r" \\cr "),
        (r"(?<=\d)(?:,\\! *|\{,\}|\\[, ])(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\(?:displaystyle|!)|\\[()\[\]]|`", ""),
        (r"\\[,;: ]|\\q?quad\b", " "),
        (r"(?<=[\w)])\*\*(?=[\d(])", "^"),
        (r"\*\*|^\s*\*|\*\s*$", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\varnothing", r"\\emptyset"),
        (r"\\(?:text(?:bf|it|rm|sf|tt|normal)|mbox|mathrm)\s*\{", r"\\text{"),
        (r"\\(?:boxed|fbox|math(?:bf|it|sf)|boldsymbol|bm|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
        (r"\\text\{\s*([^a-zA-Z{}]*|[ei]|or|and)\s*\}", r" \1 "),
        (r"\\text\{\s*(\\?\$?-?\d[^{}]*)\}", r" \1 "),
        (r"(?<=\d)(?:\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}*|st|nd|rd|th)$", ""),
        (r"(\\\$[\d.,]+) ?([kKMB])\b", lambda m: f"{m[1]} {_SUFFIXES[m[2].upper()]}"),
        (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", r" \\text{degrees}"),
        (r"\\?%", r" \\text{percent}"),
        (r"\\sqrt\s*\(([^()]*)\)|\\sqrt (\d+)|(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
        (r"\\sqrt\s*(\w)", r"\\sqrt{\1}"),
        (r"\^(\d{2,})", r"^{\1}"),
        (r"([_^])\{(\w)\}", r"\1\2"),
        (r"\s+", " "),
    ]
]
_FRACTION = re.compile(rf"\\frac\s*{_ARGUMENT}\s*{_ARGUMENT}")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_BRACKET = r"(?P<open>\\begin\b|\\langle\b|[(\[{])|(?P<close>\\end\b|\\rangle\b|[)\]}])"


def normalise(text: str) -> str:
    r"""Remove what only changes the look. Words stay in `\text{}`, and a currency sign becomes `\$`."""
    text = _SUPERSCRIPT.sub(lambda match: f"^{{{match[0]}}}", text)
    text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text)).translate(_SYMBOLS)
    lone_dollar = len(re.findall(r"(?<!\\)\$", text)) == 1
    text = re.sub("[€£¥₹]", r"\\$", re.sub(r"(?<!\\)\$", r"\\$" if lone_dollar else "", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _braced(text).strip().rstrip(".,;: ")


def _braced(text: str) -> str:
    """Put braces around the arguments of every fraction."""
    return _FRACTION.sub(
        lambda m: r"\frac" + "".join(f"{{{_braced(a.strip('{}'))}}}" for a in m.groups()), text
    )


def plain(text: str) -> str:
    r"""Take words out of their `\text{}`."""
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split())


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern, but not inside brackets."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(f"{_BRACKET}|{separator}", text):
        depth += bool(match["open"]) - bool(match["close"])
        if not depth and not match["open"] and not match["close"]:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def bracketed(text: str) -> tuple[str, str] | None:
    """Return the pair of brackets around the whole of a text, if there is one, and what is inside."""
    if not (match := re.fullmatch(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])", text)):
        return None
    depth = 0
    for bracket in re.finditer(_BRACKET, match[2]):
        if (depth := depth + (1 if bracket["open"] else -1)) < 0:
            return None
    brackets = (match[1] + match[3]).replace(r"\langle", "(").replace(r"\rangle", ")")
    return brackets.replace("\\", ""), match[2].strip()
