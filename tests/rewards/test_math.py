import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import graded
from rlvr.data.sources import read_part
from rlvr.rewards.base import UnusableError
from rlvr.rewards.verifiers.equality import is_right
from rlvr.rewards.verifiers.math_answers import math_answers
from tests.rewards.grading import attempt, grade, make_grader, mistakes

TOWER = r"\boxed{9^{9^{9^{9}}}}"
RIGHT = [
    ("The total is $12,450.", "12450"),
    ("It is 36, all told, I think.", 36),
    ("#### -7", "-7"),
    ("#### 45\n" + "That is all there is to say about it. " * 12, "45"),
    (r"\boxed{45}", "3 * 15 = 45\n#### 45"),
    (r"\boxed{630} and once more \boxed{630}", "630"),
    (r"\boxed{11}, but I dropped a term: \boxed{14}", "14"),
    (r"\boxed{\frac49}", r"\dfrac{4}{9}"),
    ("3*19 = 57, plus 4. Final Answer: **61**", "61"),
    (r"\boxed{25\%}", "25"),
    (r"\boxed{25\%}", "0.25"),
    ("It is 15.", r"Half, $\frac12$, of 30 leave. Answer: 15."),
    (r"\boxed{1\,250\,000}", "1250000"),
    (r"\boxed{\$1{,}080.00}", "1,080"),
    ("The answer is -$3.50.", -3.5),
    (r"\boxed{-\frac{3}{4}}", r"\frac{-3}{4}"),
    (r"\boxed{2\tfrac{1}{4}}", "9/4"),
    (r"\boxed{0.\overline{3}}", r"\frac13"),
    (r"\boxed{0.333333}", r"\frac13"),
    (r"\boxed{120 \text{ minutes}}", r"2 \text{ hours}"),
    (r"\boxed{1.5 \text{ billion}}", "1500000000"),
    ("The answer is 12 square feet.", "12"),
    (r"\boxed{x = 5}", "5"),
    (r"\boxed{y = 2x + 1}", "y = 1 + 2x"),
    (r"\boxed{1 \pm \sqrt{2}}", r"1-\sqrt2, 1+\sqrt2"),
    (r"\boxed{\sqrt{8}}", r"2\sqrt{2}"),
    (r"\boxed{(x-1)(x+1)}", "x^2-1"),
    (r"\boxed{x < 2}", r"(-\infty, 2)"),
    (r"\boxed{[0, \tfrac12)}", "[0,0.5)"),
    (r"\boxed{\left(3, \frac{\pi}{2}\right)}", r"(3,\pi/2)"),
    (r"\boxed{\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}}", r"\begin{pmatrix} \frac12 \\ 3 \end{pmatrix}"),
    (r"\boxed{5!}", "120"),
    (r"\boxed{\binom{5}{2}}", "10"),
    ("The answer is 6.02e23.", r"6.02 \times 10^{23}"),
    (r"\boxed{\text{Evelyn}}", "evelyn"),
    ("The answer is (B).", "B"),
    ("The answer is 4:30 pm.", r"4:30 \text{ p.m.}"),
    ("So she has 5 - 8 = -3 left.", "-3"),
    ("The answer is 7, not 8.", "7"),
    (r"\boxed{8}", ["7", "8"]),
    ("**Answer:** 1,024", 1024.0),
    (r"$\boxed{\displaystyle\frac{\pi}{4}}$", r"\pi/4"),
    ("The answer is negative 5.", "-5"),
    ("The answer is twenty-five.", "25"),
    ("The answer is $1.2M.", "1200000"),
    (r"\boxed{12^{\text{th}}}", "12"),
    (r"\boxed{\cfrac{1}{1+\frac12}}", "2/3"),
    (r"\boxed{y = 3, x = 2}", "(2,3)"),
    ("Final Answer: The final answer is $42$. I hope it is correct.", "42"),
    ("答案是 42。", "42"),
    (r"\boxed{(1+i)^2}", "2i"),
    (r"\boxed{x \le -1 \text{ or } x > 3}", r"(-\infty,-1]\cup(3,\infty)"),
    (r"\boxed{\textbf{(D)}\ 12}", "12"),
]
WRONG = [
    (r"\boxed{-\infty}", r"\infty"),
    (r"\boxed{5}", r"\infty"),
    (r"\boxed{x = 3, y = 2}", "(2,3)"),
    ("The answer is negative 5.", "5"),
    ("The total is $12,450.", "450"),
    ("#### -7", "7"),
    (r"\boxed{12}, \boxed{345}", "12345"),
    (r"\boxed{1/3^{60}}", "1/3^{61}"),
    ("2x+y+7=0", "3*x-y+1=0"),
    (r"$7\sqrt(3)$", "7"),
    (r"\boxed{0.4\%}", r"40\%"),
    (r"\boxed{9}", "4, 9"),
    (r"\boxed{4, 9}", "9"),
    (r"\boxed{3} or \boxed{4}", "4"),
    (r"\boxed{3 \text{ or } 4}", "3"),
    ("The answer is 3 or 4.", "3"),
    ("The answer is either 3 or 4.", "4"),
    ("It could be 12, 13 or 14.", "14"),
    ("The answer is 5. Or maybe 6.", "5"),
    ("The answer is not 5.", "5"),
    ("1 2 3 4 5", "5"),
    (r"<think>It is \boxed{5}", "5"),
    (r"\boxed{}", "0"),
    ("the", "5"),
    (r"\boxed{0.33}", r"\frac13"),
    (r"\boxed{3.14}", r"\pi"),
    (r"\boxed{[0, 1]}", "[0, 1)"),
    (r"\boxed{5x}", "5"),
    (r"\boxed{5i}", "5"),
    (r"\boxed{3 \text{ million}}", "3"),
    (r"\boxed{5 \text{ cm}}", r"5 \text{ kg}"),
    (r"\boxed{x > 5}", "5"),
    (r"\boxed{10^{-30}}", "0"),
    (r"\boxed{\frac{1}{0}}", "0"),
    (r"\boxed{\text{odd}}", r"\text{dod}"),
    (r"\boxed{__import__('os').getpid()}", "1"),
]


def test_kinds_of_answer():
    assert not mistakes("math", [(*case, 1) for case in RIGHT] + [(*case, 0) for case in WRONG])


@pytest.mark.parametrize("reward", ["math", "gsm8k"])
def test_agrees_with_every_label_of_gsm8ks_model_solutions(gsm8k, reward):
    cases = graded.model_solutions(gsm8k / "example_model_solutions.jsonl")
    assert len(cases) == 5276
    assert not mistakes(reward, cases)


def test_every_gsm8k_reference_is_accepted(gsm8k):
    lines = [line for name in ("train", "test") for line in (gsm8k / f"{name}.jsonl").read_text().split("\n")]
    solutions = [json.loads(line)["answer"] for line in lines if line]
    assert not mistakes(
        "math", [(text, ref, 1) for text in solutions for ref in (text, text.split("#### ")[1])]
    )


def test_every_math500_reference_is_accepted(real):
    answers = [row["answer"] for row in json.loads(real("math500.json").read_text())]
    forms = [r"So we get $\boxed{@}$.", "The final answer is $@$.", "@"]
    assert not mistakes(
        "math", [(form.replace("@", answer), answer, 1) for answer in answers for form in forms]
    )


def test_the_hard_cases(real):
    rows = map(json.loads, real("math_cases.jsonl").read_text().splitlines())
    cases = [(row["response"], row["reference"], row["correct"]) for row in rows]
    assert not mistakes({"_target_": "math", "seconds": 2}, cases)


@pytest.mark.parametrize(
    "reference", ["", " ", None, [], {"a": 1}, "First halve it and then add one to what is left over."]
)
def test_an_unusable_reference_is_reported_and_pays_nothing(reference):
    assert isinstance(grade("math", [("banana", reference)])[0], UnusableError)


@pytest.mark.parametrize(
    ("reward", "lines"),
    [
        ("math", [3, 4, 5]),
        ({"_target_": "sum", "parts": {"answer": "gsm8k"}}, [2, 3, 4, 5]),
        ({"_target_": "route", "routes": {"*": "math"}}, [3, 4, 5]),
        ({"_target_": "cascade", "judge": "exact"}, []),
    ],
)
def test_unreadable_references_are_listed_with_their_rows(tmp_path, caplog, reward, lines):
    references = ["4", r"\sqrt2", "\frac{1}{2}", r"\frac{1}{2", "Halve it and then add one to what is left."]
    file = tmp_path / "tasks.jsonl"
    file.write_text("".join(json.dumps({"prompt": text, "answer": text}) + "\n" for text in references))
    tasks = read_part("data.train", {"file": str(file), "skip": 1}).tasks

    make_grader(reward).report_unreadable(tasks[::-1])
    assert [line for line in range(1, 6) if f"tasks.jsonl, line {line}: the " in caplog.text] == lines


def test_so_are_those_that_only_algebra_cannot_read(tmp_path, caplog, monkeypatch):
    readable = [
        r"\sqrt2 \text{ cm}",
        r"x = 1 \pm \pi",
        r"(1, \frac{\pi}{2}]",
        "4:30 pm",
        r"\text{no solution}",
    ]
    references = ["3 + * 4", r"(1, \frac{2})", *readable]
    file = tmp_path / "tasks.jsonl"
    file.write_text("".join(json.dumps({"prompt": text, "answer": text}) + "\n" for text in references))
    tasks = read_part("data.train", {"file": str(file)}).tasks

    make_grader("math").report_unreadable(tasks)
    assert [line for line in range(1, 8) if f"tasks.jsonl, line {line}: " in caplog.text] == [1, 2]

    monkeypatch.setattr("rlvr.rewards.references.PARSING_SECONDS", -1)
    make_grader("math").report_unreadable(tasks)
    assert "were not checked" in caplog.text


def test_off_the_main_thread():
    with ThreadPoolExecutor() as thread:
        assert not thread.submit(mistakes, "math", [(r"\boxed{\sqrt4}", "2", 1)]).result()


def test_power_towers_block_nothing_and_leave_no_process():
    before = set(psutil.Process().children(recursive=True))

    async def main():
        grader = make_grader({"_target_": "math", "seconds": 2}, grading={"workers": 2})
        await grader.grade(attempt(r"\boxed{\sqrt4}", "2"))
        towers = [asyncio.create_task(grader.grade(attempt(TOWER, "81"))) for _ in range(3)]
        await asyncio.sleep(0.05)
        assert (await grader.grade(attempt(r"\boxed{\sqrt{25}}", "5"))).reward == 1
        assert not any(tower.done() for tower in towers)
        assert [score.reward for score in await asyncio.gather(*towers)] == [0, 0, 0]
        await grader.close()

    asyncio.run(main())
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    "reward", ["gsm8k", "docmath", "exact", "f1", "substring", "needles", "format", "choice"]
)
def test_a_degenerate_reply_costs_little_time(reward):
    pieces = [
        "9",
        "1,",
        "1 ",
        " ",
        "\n",
        "{",
        "(",
        "$",
        "\\",
        "a ",
        "*",
        "#",
        "answer is ",
        r"\boxed{",
        r"\boxed{1}",
    ]
    pieces += ["<answer>", r"\text{", r"\(", r"\frac", "1 or ", "wait ", ". ", "-", "<<"]
    for piece in pieces:
        for lead in ("", "The answer is "):
            start = time.process_time()
            (score,) = grade(
                reward, [(lead + piece * (100_000 // len(piece)), "G" if reward == "choice" else "7")]
            )
            assert time.process_time() - start < 2, (lead, piece)
            assert score.reward == 0 or reward == "format"


@settings(max_examples=500, deadline=None)
@given(
    st.lists(
        st.sampled_from([*"0159.,-+/^_{}()[]$%=: xe", r"\frac", r"\text{m}", r"\pm", " or ", "½", "²", "٣"]),
        max_size=12,
    )
)
def test_no_reply_makes_the_rules_raise(pieces):
    answers = math_answers("\\boxed{" + "".join(pieces) + "}") + math_answers("So " + "".join(pieces))
    assert not any(is_right([answer], "777", lambda *_: False) for answer in answers)


def test_document_maths():
    assert not mistakes(
        "docmath",
        [
            ("The answer is 1,001.", "1000", 1),
            ("The answer is 1,002.", "1000", 0),
            ("The answer is $3.2 million.", 3.2, 1),
            ("The answer is 12.5%.", "0.125", 1),
            ("The answer is -1000.", "1000", 0),
            ("The answer is 100.", "1000", 0),
            ("The answer is 1000 or 2000.", "1000", 0),
        ],
    )
