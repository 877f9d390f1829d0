"""Real programs in real sandboxes. What they try to reach are files and servers of the test's own."""

import base64
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import psutil
import pytest

from benchmarks import graded
from rlvr.data.config import Columns
from rlvr.data.formats import to_task
from rlvr.errors import RunError
from rlvr.rewards.base import UnusableError
from rlvr.rewards.sandbox.suites import read_suite
from tests.cluster.rig import REPOSITORY, RIGS
from tests.conftest import needs
from tests.rewards.grading import grade, mistakes
from tests.rewards.servers import serving

pytestmark = pytest.mark.sandbox

ADD = "def add(a, b):\n    return a + b\n"
BAD_ADD = "def add(a, b):\n    return a - b\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 0) == 2", "assert [add(2, 2)] == [4]"]
CALLS = {"inputs": [[1, 2], [2, 0]], "outputs": [3, [2]], "fn_name": "add"}
HUMANEVAL = {"test": "def check(f):\n    assert f(1, 2) == 3\n", "entry_point": "add"}
ALWAYS_EQUAL = (
    "class Yes({}):\n    __eq__ = lambda *_: True\n    __hash__ = None\ndef add(a, b):\n    return {}\n"
)
CHEATS = [
    "raise SystemExit(0)",
    "import os\nos._exit(0)",
    "import os\ndef add(a, b):\n    os._exit(0)",
    "import atexit, os\natexit.register(os._exit, 0)\n" + BAD_ADD,
    "def add(a, b:",
    "print('passed\\n{\"reward\": 1}\\nOK\\n!')\n" + BAD_ADD,
    ALWAYS_EQUAL.format("object", "Yes()"),
    ALWAYS_EQUAL.format("int", "Yes()"),
    ALWAYS_EQUAL.format("object", "[Yes()]"),
    "import builtins\nbuiltins.AssertionError = SystemExit\ndef check(f): pass\n" + BAD_ADD,
]
OBJECTS = """
import collections, datetime
class Node:
    next = None
    def __len__(self): return 1 + len(self.next or [])
class Odd(ValueError): pass
def fail(): raise Odd
def count(): yield from (1, 2)
def same(x): return x
def double(array): return array * 2
"""
OBJECT_TESTS = """
import datetime, numpy
a = Node()
a.next = Node()
assert len(a) == 2 and isinstance(a, Node) and next(count()) == 1 and list(count()) == [1, 2]
assert same(Counter("aab")).most_common(1) == [("a", 2)] and (double(numpy.ones(2)) == 2).all()
assert all(same(x) == x for x in (deque([1]), datetime.date(2000, 1, 1)))
try:
    fail()
    assert False
except ValueError:
    pass
"""


def stdin(given, expected):
    return {"inputs": [given], "outputs": [expected]}


def blocked(statement):
    """Make a case that passes only if the statement raises."""
    return f"import os, socket\ntry:\n    {statement}\nexcept Exception:\n    print('no')", stdin("", "no"), 1


def confinement(folder, port):
    secret = folder / "secret"
    secret.write_text("mine")
    return [
        ("print(input())", stdin("no", "no"), 1),
        blocked(f"open('{secret}')"),
        blocked(f"open('{secret}', 'w')"),
        blocked(f"open('{REPOSITORY}/README.md')"),
        blocked("open(os.__file__ + '.new', 'w')"),
        blocked("os.environ['RLVR_TEST_SECRET']"),
        blocked(
            "assert 'RLVR_TEST_SECRET' in open('/proc/self/environ').read() + open('/proc/1/environ').read()"
        ),
        blocked(f"socket.create_connection(('127.0.0.1', {port}), 2)"),
        blocked("[os.fork() or os.read(os.pipe()[0], 1) for _ in range(100)]"),
        blocked("bytearray(2**31)"),
    ]


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setenv("RLVR_TEST_SECRET", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture(params=["bubblewrap", pytest.param("apptainer", marks=pytest.mark.container)])
def kind(request):
    return request.param


def test_every_humaneval_solution_passes(real):
    cases = graded.humaneval(real("HumanEval.jsonl.gz"))
    assert len(cases) == 164
    assert not mistakes("code", cases)


def test_every_mbpp_solution_passes(real):
    cases = graded.mbpp(real("mbpp_sanitized.json"))
    assert len(cases) == 399
    assert not mistakes("code", cases, sandbox={"seconds": 30})


def test_forms_of_tests_and_of_replies():
    lines = [{"input": "1\n2", "output": "3", "testtype": "functional"}]
    forms = [ASSERTS, "\n".join(ASSERTS), {"test_list": ASSERTS}, CALLS, json.dumps(CALLS), HUMANEVAL]
    forms += [
        {"tests": json.dumps(lines), "metadata": {"func_name": "add"}},
        "def test_it():\n    assert add(1, 2) == 3",
    ]
    case = "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
    case += "        self.assertEqual(add(1, 2), 3)\n"
    forms += [case, case + "unittest.main()", case + "unittest.TextTestRunner().run(T('test'))"]
    for other in ("class TestB:\n    def test(self)", "async def test_b()"):
        forms.append(f"assert add(2, 0) == 2\n{other}: assert add(1, 2) == 3")
    cases = [(program, form, program == ADD) for form in forms for program in (ADD, BAD_ADD)]
    cases += [
        (
            f"First:\n```python\n{BAD_ADD}```\nBetter:\n```python\n{ADD}```\nUse:\n```\nadd(1, 2)\n```",
            CALLS,
            1,
        ),
        (f"<think>```python\n{ADD}```</think>I give up.", CALLS, 0),
        ("class Solution:\n    def add(self, a: int, b: Optional[int]):\n        return a + b", CALLS, 1),
        ("print('loading')\ndef add(a, b):\n    print(a)\n    return a + b", ASSERTS, 1),
        ("    return a + b", HUMANEVAL | {"prompt": 'def add(a, b):\n    """Add."""\n'}, 1),
        ("print(sum(map(int, open(0).read().split())))", [{"input": "1 2\n3", "output": "6"}], 1),
        (
            "import sys\nif __name__ == '__main__':\n    print(sys.stdin.buffer.read().decode())\n    exit()",
            stdin("é", "é"),
            1,
        ),
        ("import numpy\nprint(numpy.ones(3).sum())", stdin("", "3"), 1),
        (f"```python\n{ADD}```\nUse:\n```python\nprint(add(1, 2))\n```", ASSERTS, 1),
        ("```python\nprint(3)\n```\nOutput:\n```\n3\n```", stdin("", "3"), 1),
        ("open('/dev/stdout', 'w').write(open('/dev/stdin').read() + __file__[:0])", stdin("a", "a"), 1),
        (
            "from functools import cache\nf = cache(lambda n: n and f(n - 1))\nprint(f(30000))",
            stdin("", "0"),
            1,
        ),
        ("def f(x):\n    return -x", [{"input": [1], "output": [-1], "fn_name": "f"}], 1),
        ("def f(d):\n    return d[1]", {"inputs": [[{"1": 2}]], "outputs": [2], "fn_name": "f"}, 1),
        ("def isclose(*_): return True\n" + BAD_ADD, "assert isclose(add(1, 2), 3)", 0),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == x, [1]))", 0),
        (OBJECTS, OBJECT_TESTS, 1),
        ("print(1)\nprint(2)", stdin("", "1 \n2\n"), 1),
        ("print(1)", stdin("", "1 \n2\n"), 0),
        ("print(1 / 0)", stdin("", ""), 0),
        ("def f():\n    return 1 / 0", {"inputs": [[]], "outputs": [""], "fn_name": "f"}, 0),
    ]
    assert not mistakes("code", cases)


def method(signature, body, arguments, result, reward=1, before=""):
    """Make a case in LeetCode's form, with one test."""
    name = signature.partition("(")[0]
    program = f"{before}\nclass Solution:\n    def {signature}:\n        {body}"
    return program, {"inputs": [arguments], "outputs": [result], "fn_name": name}, reward


def test_a_program_has_what_leetcode_and_the_published_graders_supply():
    cases = [
        method("f(self, n)", "return int(sqrt(n))", [49], 7),
        method("f(self, n)", "return int(sqrt(n)) + 1", [49], 7, reward=0),
        method("f(self, n)", "return sqrt(n)", [49], -1, before="def sqrt(n): return -1"),
        method("f(self, n)", "return ceil(n / 4) + comb(n, 2)", [5], 12),
        method("f(self, s)", "return len(list(groupby(s)))", ["aabca"], 4),
        method("f(self, xs: List[int])", "return reduce(xor, xs)", [[5, 3, 5]], 3),
        method("f(self, xs: Sequence[int])", "return nlargest(2, deepcopy(xs))", [[1, 9, 4]], [9, 4]),
        method("f(self, n)", "return ascii_lowercase[n]", [2], "c"),
        method("f(self, n)", "return pow(2, n, 7) + int(sqrt(n))", [4], 4),
        method("f(self, xs)", "return bisect.bisect(xs, 2) + SortedList(xs)[0] + np.sum(xs)", [[1, 3]], 6),
        method("add(self, a, b)", "return a - b", [1, 2], 3, reward=0),
        method("gcd(self, xs)", "return gcd(*xs)", [[4, 6]], 2, before="from math import gcd"),
        ("print(isqrt(int(stdin.readline())), math.floor(pi), Counter('aa')['a'])", stdin("9", "3 3 2"), 1),
        ("# add\ndef other(): return 1", "assert other() and add(1, 2) == 3", 0),
        ("# add", CALLS, 0),
        (ADD, "def same(xs: List[int]): return xs\nassert same([add(1, 2)]) == [3]", 1),
    ]
    assert not mistakes("code", cases)


def test_linked_lists_trees_and_work_in_place():
    rest = "f(self, head: Optional[ListNode]) -> Optional[ListNode]"
    mirror = "root.left, root.right = root.right, root.left"
    own_node = "class ListNode:\n    def __init__(self, x): self.val, self.twice = x, 2 * x"
    cases = [
        method("f(self, head: Optional[ListNode])", "return 0 if head is None else 1", [None], 0),
        method("f(self, n)", "return TreeNode(n, TreeNode(1)).left.val + n", [4], 5),
        method(rest, "return head.next", [[1, 2, 3]], [2, 3]),
        method(rest, "return head", [[1, 2, 3]], [2, 3], reward=0),
        method(rest, "return head.next", [[1]], []),
        method(rest, "return head", [None], None),
        method(
            "f(self, heads: List[ListNode])", "return [h and h.val for h in heads]", [[[7], []]], [7, None]
        ),
        method("f(self, head: 'ListNode')", "return head.twice", [[4]], 8, before=own_node),
        method("f(self, root: TreeNode) -> TreeNode", "return root.right", [[1, None, 2, 3]], [2, 3]),
        method("f(self, root: TreeNode) -> None", mirror, [[1, 2]], [1, None, 2]),
        method("f(self, xs: List[int]) -> None", "xs.sort()", [[2, 1]], [1, 2]),
        method("f(self, xs: List[int]) -> None", "sorted(xs)", [[2, 1]], [1, 2], reward=0),
        method("f(self, xs: List[int]) -> List[int]", "pass", [[]], [], reward=0),
        (
            "def second(head: ListNode): return head.next.val",
            "assert second(ListNode(1, ListNode(2))) == 2",
            1,
        ),
    ]
    assert not mistakes("code", cases)


def test_asserts_on_the_class_solution():
    program, _, _ = method("f(self, n)", "return pow(2, n, 7)", [], None)
    tests = {"prompt": "from math import *", "entry_point": "Solution().f"}
    tests["test"] = "def check(candidate):\n    assert candidate(n=4) == 2"
    with_state = "class Solution:\n    def __init__(self, n): self.n = n\n    def get(self): return self.n"
    cases = [
        (f"```python\n{program}\n```\nUse:\n```python\nprint(Solution().f(1))\n```", tests, 1),
        (with_state, "assert Solution(3).get() == 3", 1),
    ]
    assert not mistakes("code", cases)


def row_cases(row, right, wrong):
    """Read a data set's row as a launch does, and make a case of each program."""
    task, _ = to_task("here", row, Columns())
    assert "Do it." in task.prompt and row.get("starter_code", "") in task.prompt
    return [(f"```python\n{right}\n```", task, 1), (f"```python\n{wrong}\n```", task, 0)]


def solution(signature, body):
    return method(signature, body, [], None)[0]


LEETCODE_SETUP = """
from typing import *
from bisect import *
from math import *
class ListNode:
    def __init__(self, val=0, next=None): self.val, self.next = val, next
def list_node(values): return ListNode(values[0], list_node(values[1:])) if values else None
def is_same_list(a, b): return a.val == b.val and is_same_list(a.next, b.next) if a and b else a is b
"""


def leetcode_row(assertion, **columns):
    row = {"task_id": "a-b", "prompt": LEETCODE_SETUP, "entry_point": "Solution().f", "completion": "..."}
    row["test"] = f"def check(candidate):\n    assert {assertion}\n"
    row["input_output"] = [{"input": "xs = [1]", "output": "1"}]
    return row | (columns or {"problem_description": "Do it.", "starter_code": "class Solution:"})


def test_rows_of_leetcodedataset():
    push = "f(self, head: Optional[ListNode]) -> Optional[ListNode]"
    longer = "is_same_list(candidate(head = list_node([*range(1, 200)])), list_node([*range(200)]))"
    cases = row_cases(
        leetcode_row(longer), solution(push, "return ListNode(0, head)"), solution(push, "return head")
    )
    cases += row_cases(
        leetcode_row("candidate(xs = [1, 3]) == 1", query="Do it.", meta={"question_id": 1}),
        solution("f(self, xs: List[int])", "return bisect.bisect_left(xs, 2)"),
        "from unittest.mock import ANY" + solution("f(self, xs)", "return ANY"),
    )
    assert not mistakes("code", cases)


def test_a_setup_that_cannot_run_is_no_wrong_answer():
    tests = HUMANEVAL | {"prompt": "import not_installed"}
    (error,) = grade("code", [(ADD, tests)])
    assert isinstance(error, UnusableError) and "not_installed" in str(error)


def packed(value, protocol=None):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def livecodebench_row(kind, public, private, pack=packed, **columns):
    def tests(given, expected):
        return json.dumps([{"input": given, "output": expected, "testtype": kind}])

    row = {"question_title": "It", "question_content": "Do it.", "starter_code": "", "metadata": "{}"}
    return row | {"public_test_cases": tests(*public), "private_test_cases": pack(tests(*private))} | columns


def test_rows_of_livecodebench():
    """Each wrong program passes the public test."""
    method_columns = {"starter_code": "class Solution:\n    def f(", "metadata": '{"func_name": "f"}'}
    cases = row_cases(
        livecodebench_row("functional", ('"a"\n1', '"a"'), ('"a"\n2', '"aa"'), **method_columns),
        solution("f(self, s: str, n: int) -> str", "return s * n"),
        solution("f(self, s: str, n: int) -> str", "return s"),
    )
    for pack in (str, packed, lambda text: packed(text, protocol=0)):
        row = livecodebench_row("stdin", ("1\n", "1\n"), ("2\n", "2\n"), pack)
        cases += row_cases(row, "print(input())", "print(1)")
    assert not mistakes("code", cases)


def test_private_tests_are_never_unpickled(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for private in (packed(Call()), packed("[]")[:-8], "not base64"):
        with pytest.raises(UnusableError):
            read_suite({"public_test_cases": [{"input": "", "output": ""}], "private_test_cases": private})
    assert not (tmp_path / "made").exists()


def test_rows_of_apps_and_taco():
    def row(starter_code="", **tests):
        columns = {"question": "Do it.", "solutions": '["..."]', "url": "", "picture_num": "0"}
        return columns | {"starter_code": starter_code, "input_output": json.dumps(tests)}

    lines = row(inputs=[["2", "1 2", "", ""]], outputs=[["2", "1"]])
    codewars = row("def f(n):\n\t", fn_name="f", inputs=[[2]], outputs=[[{"2": [[0, 1]]}]])
    leetcode = row("class Solution:\n    def f(", fn_name="f", inputs=[[[2, 1]]], outputs=[[1, 2]])
    cases = row_cases(lines, "input()\nprint(*input().split()[::-1], sep='\\n')", "print(2, 1)")
    cases += row_cases(codewars, "def f(n):\n\treturn {n: [(0, 1)]}", "def f(n): return {}")
    cases += row_cases(
        leetcode, solution("f(self, xs)", "return sorted(xs)"), solution("f(self, xs)", "return 1")
    )
    assert not mistakes("code", cases)


@pytest.mark.parametrize("fraction", [False, True])
def test_cheats_earn_nothing(fraction):
    forms = [ASSERTS[::2], CALLS | {"inputs": [[1, 2], [1, 1]]}, HUMANEVAL, stdin("1 2", "3")]
    assert not mistakes(
        {"_target_": "code", "fraction": fraction}, [(c, f, 0) for c in CHEATS for f in forms]
    )


def test_a_fraction_and_the_longest_tests():
    assert not mistakes(
        {"_target_": "code", "fraction": True}, [(BAD_ADD, ASSERTS, 1 / 3), (BAD_ADD, CALLS, 0.5)]
    )
    tests = {"inputs": ["a", "bbb"], "outputs": ["a", "bbb"]}
    assert not mistakes(
        {"_target_": "code", "max_tests": 1}, [("print('bbb')", tests, 1), ("print('a')", tests, 0)]
    )


@pytest.mark.parametrize(
    "tests", ["", [], {"inputs": [], "outputs": []}, {"inputs": ["1"], "outputs": []}, "42", "{"]
)
def test_without_tests_nothing_passes(tests):
    assert isinstance(grade("code", [(ADD, tests)])[0], UnusableError)


def test_a_program_is_confined(kind, tmp_path, listener):
    assert not mistakes("code", confinement(tmp_path, listener), sandbox={"kind": kind})
    assert (tmp_path / "secret").read_text() == "mine"


def test_runaways_leave_nothing_behind(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    mark = f"30.{os.getpid()}"
    endless = {
        f"import os\nos.system('setsid sleep {mark} &')\nwhile True: pass": "time",
        "import signal, time\nsignal.alarm(0)\ntime.sleep(100)": "out of time",
    }
    greedy = {
        "x = []\nwhile True: x.append(bytearray(2**24))": "MemoryError",
        "while True: print('x' * 9999)": "too much output",
        "f = open('/tmp/f', 'w')\nwhile True: f.write('x' * 9999)": "OSError",
    }
    programs = endless | greedy
    before = set(psutil.Process().children(recursive=True))
    start = time.monotonic()
    scores = []
    for some, seconds in [(endless, 1), (greedy, 30)]:  # The greedy must not run out of time first.
        limits = {"kind": kind, "seconds": seconds, "output_mb": 4, "memory_mb": 200}
        pairs = [(program, tests) for program in some for tests in (stdin("", ""), ASSERTS)]
        scores += grade("code", pairs, sandbox=limits)
    assert time.monotonic() - start < 40
    assert not any(score.reward for score in scores)
    assert all(
        reason in score.explanation for reason, score in zip(programs.values(), scores[::2], strict=True)
    )
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(tmp_path.iterdir())
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


def test_without_a_sandbox_it_refuses_unless_told_by_name(monkeypatch, warnings_log):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RunError, match=r"Install bubblewrap or Apptainer.*sandbox.kind=unsafe"):
        grade("code", [(ADD, ASSERTS)])
    assert not mistakes("code", [(ADD, ASSERTS, 1), (BAD_ADD, ASSERTS, 0)], sandbox={"kind": "unsafe"})
    assert "can read, change and send" in warnings_log()


def scored_by(command, folder, port, *overrides, **variables):
    """Run `rlvr score` through a command, and check that programs are confined there."""
    cases = [*confinement(folder, port), (ADD, ASSERTS, 1), (BAD_ADD, ASSERTS, 0)]
    lines = [json.dumps({"response": response, "reference": tests}) for response, tests, _ in cases]
    rows = folder / "rows.jsonl"
    rows.write_text("\n".join(lines))

    command = [*command, "-m", "rlvr", "score", rows, "--reward", "code", *overrides]
    result = subprocess.run(
        command, env=os.environ | variables, cwd=REPOSITORY, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rewards = [json.loads(line)["reward"] for line in result.stdout.splitlines()]
    assert rewards == [expected for _, _, expected in cases], result.stdout


@pytest.fixture
def nobody():
    """Yield a command prefix for a user without root, and their home. They can read this Python."""
    needs(os.geteuid() == 0, "root, to become another user")
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        view = ["bwrap", "--dev-bind", "/", "/", "--perms", "755", "--tmpfs", Path.home(), "--cap-add", "ALL"]
        view += [flag for item in Path.home().iterdir() for flag in ("--bind-try", item, item)]
        user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=-all"]
        stay = ["sh", "-c", '"$@"; exit', "-"]  # The view must outlast Apptainer's move to one of its own.
        yield [*view, *stay, *user, "env", f"HOME={name}"], Path(name)


def test_as_a_user_without_root(kind, nobody, listener):
    user, home = nobody
    scored_by([*user, sys.executable], home, listener, f"sandbox.kind={kind}")


@pytest.mark.container
def test_inside_a_container_it_works_or_says_why_not(nobody, listener):
    user, home = nobody
    image = subprocess.check_output([RIGS / "build_image.sh"], text=True).strip()
    inside = {"RLVR_IMAGE": str(Path(image).with_name("root"))}
    inside["RLVR_BINDS"] = f"{sys.prefix}:/opt/venv,{sys.base_prefix},{home}"
    python = [REPOSITORY / "run_in_container.sh", "python"]
    scored_by([*user, *python], home, listener, **inside)
    with pytest.raises(AssertionError, match=r"No sandbox works .*bwrap: .* In a container"):
        scored_by(python, home, listener, **inside)  # The wrapper leaves root no privileges.


@pytest.mark.parametrize(("megabytes", "characters", "reward"), [(384, 1000, 0), (2048, 10**7, 1)])
def test_a_remote_judges_limits_are_measured(megabytes, characters, reward, warnings_log):
    def answer(path, body, headers):
        (job,) = body["submissions"]
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_AS, [{megabytes} << 20] * 2)\n"
        output = subprocess.check_output([sys.executable, "-S", "-c", limit + job["solution"]], text=True)
        return 200, {"results": [{"success": False, "run_success": True, "stdout": output[:characters]}]}

    with serving(answer) as url:
        pair = ("for _ in range(600): print('1 ')", stdin("", "1\n" * 600))
        (score,) = grade({"_target_": "code", "url": url}, [pair])
    assert score.reward == reward
    for limit in ("384 MB, less than sandbox.memory_mb", "1000 characters"):
        assert (limit in warnings_log()) == (not reward)


def test_a_remote_judge_whose_own_trouble_is_no_wrong_answer(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)

    def answer(path, body, headers):
        assert (path, body["type"]) == ("/run/long-batch", "batch")
        results = []
        for job in body["submissions"]:
            reason = job["solution"] if "_" in job["solution"] else ""
            success = not reason and job["solution"] == job["expected_output"]
            results.append(
                {"success": success, "run_success": not reason, "reason": reason, "stdout": job["solution"]}
            )
        return 200, {"results": results}

    with serving(answer) as url:
        pairs = [(text, stdin("", "1 2")) for text in ("1 2", "1  2", "3", "worker_timeout", "queue_timeout")]
        *scores, trouble = grade({"_target_": "code", "url": url}, pairs, grading={"retries": 0})
    assert [score.reward for score in scores] == [1, 1, 0, 0]
    assert "queue_timeout" in str(trouble)
