"""The grade of a maths answer follows its value, however that is written."""

import random
import re
from pathlib import Path

from tests.rewards.grading import mistakes

# A reply, the answer that it gives, and numbers that only appear in it.
REPLIES = [
    (r"The orderings number 5!=\boxed{120}", "120", ["5"]),
    (r"We get $4!=\boxed{24}$.", "24", []),
    (r"There are 6! = \boxed{720} ways.", "720", []),
    (r"So $(n-1)!=\boxed{6}$, and $n!=\boxed{6}$ too.", "6", []),
    ("The answer is 5!=120.", "120", ["5"]),
    (r"So x != \boxed{7}", None, ["7"]),
    (r"So x!=\boxed{7}", None, ["7"]),
    (r"So x ≠ \boxed{7}", None, ["7"]),
    ("Answer: After 3 days she has 18", "18", ["3"]),
    ("The answer is that 4 friends pay 52 dollars in all.", "52", ["4"]),
    ("The answer is that 4 friends share 52 dollars.", "52", ["4"]),
    ("Answer: 18 eggs after 3 days", "18", ["3"]),
    ("Answer: 18 eggs on day 3", "18", ["3"]),
    ("Answer: 18 eggs, and she has 3 hens", "18", ["3"]),
    ("Answer: On day 3 she collects 18 eggs", "18", ["3"]),
    ("Answer: 3 days later, she has 18", "18", ["3"]),
    ("Answer: If she has 3 hens, she gets 18 eggs in 2 days.", "18", ["3", "2"]),
    ("Answer: The number of eggs after 3 days is 18.", "18", ["3"]),
    ("Answer: 3 shirts and 2 hats cost $45.", "45", ["3", "2"]),
    ("Answer: It takes 5 hours to make 3 cakes.", "5", ["3"]),
    ("Answer: After 3 days it is up by 18", "18", ["3"]),
    ("Answer: After 3 days with 2 pumps", "3", ["2"]),
    ("Final Answer: The largest $n$ is 34.", "34", []),
    ("Answer: She has 18 eggs or she has 19", None, ["18", "19"]),
    ("The answer is 5 pens but it could be 6", None, ["5", "6"]),
    ("The answer is 8 minus 5", None, ["8", "5"]),
    (r"He earns $\boxed{20}$, so he has 320. The final answer is $320$.", "320", ["20"]),
    ("So we get\n\\[\n\\frac{3}{4}\n\\]", "0.75", ["4"]),
]
# Either may be the reference.
SAME = [
    (r"\{x \mid x > 2\}", r"(2, \infty)"),
    (r"\{x \mid 1 \le x < 4\}", "[1, 4)"),
    (r"\{x \in \mathbb{R} : x \le 0\}", r"(-\infty, 0]"),
    (r"\{x | x>2\}", r"\{x \mid x > 2\}"),
    (r"\left\{ t \,\middle|\, t > 2 \right\}", r"\{x : 2 < x\}"),
    (r"\{x \mid x < 1 \text{ or } x > 3\}", r"(-\infty, 1) \cup (3, +\infty)"),
    (r"\{x \mid x < 1\} \cup \{x \mid x > 3\}", r"x < 1 \text{ or } x > 3"),
    (r"\{x \mid x > 1, x < 3\}", r"x \in (1, 3)"),
    (r"\{n \in \mathbb{Z} \mid 0 < n < 3\}", r"\{1, 2\}"),
    (r"\{x \mid x > a\}", "x > a"),
    (r"\{2k \mid k \in \mathbb{Z}\}", r"\{2k : k \in \mathbb{Z}\}"),
    (r"x \leqslant 3", r"x \le 3"),
    (r"a \geqslant 2", r"[2, \infty)"),
    (r"1 \leqslant x \leqslant 5", "[1,5]"),
    ("x ⩾ 2", "2 <= x"),
    (r"x \neq 3", "x != 3"),
    (r"x > 1 \text{ and } x < 5", "5 > x > 1"),
    (r"60^\circ", r"\frac{\pi}{3}"),
    (r"45^\circ", r"\frac{\pi}{4}"),
    (r"90 \text{ degrees}", r"\frac{\pi}{2} \text{ rad}"),
    (r"\sin 30^\circ", r"\frac12"),
    ("exp(3) + 2", "2 + e^{3}"),
    ("5.0 + -2.0i", "5 - 2i"),
    ("3*pi/4", r"\dfrac{3\pi}{4}"),
    ("ln(5)", r"\ln 5"),
    ("sin(x) + 1", r"1+\sin x"),
    ("abs(x)", "|x|"),
    ("log(x)", r"\log x"),
    ("log2(8)", "3"),
    ("atan(1)", r"\pi/4"),
    ("sqrt(2*(x+1))", r"\sqrt{2x+2}"),
    ("2^(1/2)", r"\sqrt2"),
    ("10^-3", "0.001"),
    ("2(3)", "6"),
    (r"\sqrt{1/k}", r"\frac{1}{\sqrt{k}}"),
    (r"\sqrt{k^2}", "|k|"),
    (r"\forall t>0, g(t) = 1", "g(t) = 1"),
    (r"f(x) = 2x \text{ for all } x \in \mathbb{R}", "f(x) = 2x"),
    ("0,125", "0.125"),
    ("0{,}5", "0.5"),
    ("0{,}125", r"\frac18"),
    ("3,14", "3.14"),
    ("1.234,5", "1234.5"),
    ("2,5", "5,2"),
    (r"\\frac{1}{5}", "0.2"),
    ("x < 1, x > 3", r"(-\infty, 1) \cup (3, \infty)"),
    (r"x \le -3 \text{ or } x = 2", r"(-\infty, -3] \cup \{2\}"),
    ("2 < g(t) < 5", "(2, 5)"),
    (r"\sqrt2 < \pi", r"\pi > \sqrt{2}"),
    ("(1; 2; 5)", "(1, 2, 5)"),
    ("(1,5; 2)", "(1.5, 2)"),
    ("x = 2, y = 3", "(2, 3)"),
    ("a = 1, b = 4; a = 2, b = 3", "(2, 3), (1, 4)"),
    ("(y, x) = (3, 2)", "x = 2, y = 3"),
    ("(a, b, c) = (4, 5, 6)", "4, 5, 6"),
    ("(f(t), g(t)) = (t, 2)", "(t, 2)"),
    (r"k_{\min } = n + 1", "n + 1"),
    (r"\left[\begin{array}{cc}1 & 2 \\ 3 & 4\end{array}\right]", r"\begin{pmatrix}1&2\\3&4\end{pmatrix}"),
]
DIFFERENT = [
    (r"\{x \mid x \ge 2\}", r"(2, \infty)"),
    (r"\{x \mid x > 3\}", r"\{x \mid x > 2\}"),
    (r"\{n \in \mathbb{Z} \mid n > 2\}", r"(2, \infty)"),
    (r"x \leqslant 3", "x < 3"),
    (r"x > 1 \text{ and } x < 5", r"x > 1 \text{ or } x < 5"),
    (r"30^\circ", r"\frac{\pi}{3}"),
    (r"2 \text{ radians}", r"2^\circ"),
    ("60", r"\frac{\pi}{3}"),
    ("exp(3)", "e^{2}"),
    (r"\sqrt{k^2}", "k"),
    (r"\ln |x|", r"\ln x"),
    ("|x + 100|", "x + 100"),
    (r"\lfloor x \rfloor + 1", r"\lceil x \rceil"),
    (r"\forall t>0, g(t) = 1", r"\forall t<0, g(t) = 1"),
    (r"f(x) = x \text{ for all } x \text{ or } f(x) = -x", "f(x) = x"),
    ("7 = 2a + c", "2a + c"),
    ("0,125", "125"),
    ("0{,}125", "125"),
    ("1,250", "1.25"),
    ("2 3", "5"),
    ("x > 1, x < 5", r"(-\infty, \infty)"),
    (r"\sqrt2 < \pi", "0 < 1"),
    ("f(1) < f(2) < f(3)", "f(2) < f(1) < f(3)"),
    ("a = 1, b = 4; a = 2, b = 3", "(1, 3), (2, 4)"),
    ("(y, x) = (2, 3)", "x = 2, y = 3"),
    ("1, 1, 2", "1, 2, 2"),
    ("1, 1", "1, 2"),
]

# Each family writes one value, made of the digits A and B, in several ways.
FAMILIES = [
    ["AB000", "AB,000", "AB{,}000", r"AB\,000", r"\$AB,000.00", r"A.B \times 10^{4}", "A.Be4", "AB thousand"],
    ["0.AB", ".AB0", "0{,}AB", r"\frac{AB}{100}", r"\dfrac{AB0}{1000}", "AB/100", r"AB\%"],
    [r"-\frac{A}{1B}", r"\frac{-A}{1B}", r"\tfrac{A}{-1B}", "\N{MINUS SIGN}A/1B"],
    [r"A\sqrt{B}", "A*sqrt(B)", "A√B", r"\sqrt{A^2 \cdot B}", "A*B^(1/2)"],
    [r"AB^\circ", "AB°", r"\frac{AB\pi}{180}", "AB*pi/180"],
    [r"e^{A} + \ln B", "exp(A) + ln(B)", r"\ln(B) + \exp(A)"],
    ["A(x + B)", r"Ax + A \cdot B", r"\left(B + x\right) \cdot A"],
    [r"A \le x < 1B", r"A \leqslant x < 1B", "1B > x ≥ A", "[A, 1B)", r"\{x \mid A \leq x < 1B\}"],
    ["A, -B", r"\{-B, A\}", r"x = A \text{ or } x = -B"],
    ["(A, B)", r"\left( A,\ B \right)", r"\begin{pmatrix} A \\ B \end{pmatrix}"],
]
FRAMES = [r"\boxed{@}", r"Step 1 gives 77. So $\boxed{@}$.", "The answer is $@$.", r"<answer>\(@\)</answer>"]


def boxed(answer):
    return rf"\boxed{{{answer}}}"


def test_the_answer_is_what_a_reader_would_take():
    cases = [(reply, answer, 1) for reply, answer, _ in REPLIES if answer]
    cases += [(reply, number, 0) for reply, _, numbers in REPLIES for number in numbers]
    assert not mistakes("gsm8k", cases)


def test_notations():
    cases = [(boxed(answer), reference, 1) for pair in SAME for answer, reference in (pair, pair[::-1])]
    cases += [(boxed(answer), reference, 0) for pair in DIFFERENT for answer, reference in (pair, pair[::-1])]
    cases += [(r"\boxed{x \approx 11}", "11", 1), (r"\boxed{\pi \approx 3.14}", r"\pi", 1)]
    cases += [("The answer is sin(x) + abs(x).", r"|x| + \sin x", 1), (boxed("28 per cent"), "0.28", 1)]
    assert not mistakes("math", cases)


def test_answers_of_several_pieces_need_no_box():
    outside = r"(-\infty, 1) \cup (3, \infty)"
    matrix = r"\begin{pmatrix} 1 & a \\ 3 & 4 \end{pmatrix}"
    replies = [
        "x<1 or x>3",
        "The answer is x < 1 or x > 3.",
        "So $x<1$ or $x>3$.",
        r"\boxed{x<1} or \boxed{x>3}",
    ]
    cases = [
        (reply, reference, int(reference == outside)) for reply in replies for reference in (outside, "x>3")
    ]
    cases += [("So x > 1 and x < 5.", "(1, 5)", 1), ("So x > 1 or x < 5.", "(1, 5)", 0)]
    cases += [(f"The inverse is $ {matrix} $.", matrix, 1), (boxed("2, 5, 2"), "5, 2", 1)]
    assert not mistakes("math", cases)


def test_notation_keeps_the_grade_and_a_changed_value_loses_it():
    chance = random.Random(0)

    def write(family, a, b):
        return chance.choice(family).replace("A", str(a)).replace("B", str(b))

    cases = []
    for family in FAMILIES * 6:
        a, b, other = chance.sample(range(2, 10), 3)
        changed = chance.choice([(other, b), (a, other)])
        reference = write(family, a, b)
        cases.append((chance.choice(FRAMES).replace("@", write(family, a, b)), reference, 1))
        cases.append((chance.choice(FRAMES).replace("@", write(family, *changed)), reference, 0))
    assert not mistakes("math", cases)


def test_the_manuals_differences_from_math_verify_are_true():
    from math_verify import parse, verify

    manual = (Path(__file__).parents[2] / "docs/rewards.md").read_text()
    rows = re.findall(r"^\| `(.+?)` \| `(.+?)` \| ([01]) \| ([01]) \|", manual, re.MULTILINE)
    assert rows
    assert not mistakes("math", [(reply, reference, int(ours)) for reply, reference, ours, _ in rows])

    def theirs(reply, reference):
        expected = parse(f"${reference}$", parsing_timeout=None)
        return verify(expected, parse(reply, parsing_timeout=None), timeout_seconds=None)

    assert not [row for row in rows if theirs(row[0], row[1]) != int(row[3])]
