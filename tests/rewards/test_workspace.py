"""Real commands in real sandboxes. What they try to reach are files and servers of the test's own."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from benchmarks import graded
from rlvr.errors import RunError
from rlvr.rewards.config import SandboxConfig
from rlvr.rewards.sandbox.sandbox import Sandbox
from tests.cluster.rig import REPOSITORY, RIGS
from tests.rewards import test_code
from tests.rewards.test_code import ADD, ASSERTS, BAD_ADD, CALLS, CHEATS, HUMANEVAL, stdin

pytestmark = pytest.mark.sandbox

# Fixtures.
kind = test_code.kind
listener = test_code.listener
nobody = test_code.nobody


@asynccontextmanager
async def started(**limits):
    sandbox = Sandbox(SandboxConfig(**limits), 2)
    try:
        await sandbox.start()
        yield sandbox
    finally:
        sandbox.close()


def built_image():
    return Path(subprocess.check_output([RIGS / "build_image.sh"], text=True).strip())


def prepare(folder):
    """Make a secret file, a folder for temporary files and an empty one."""
    secret = Path(folder, "secret")
    secret.write_text("mine")
    scratch = Path(folder, "scratch")
    scratch.mkdir()
    empty = Path(folder, "empty")
    empty.mkdir()
    return secret, scratch, empty


async def use(kind, image, folder, port):
    """Do all that a user of a workspace relies on. `folder` is ours, and takes the temporary files."""
    secret, scratch, empty = prepare(folder)
    before = tempfile.tempdir
    tempfile.tempdir = str(scratch)
    try:
        async with started(kind=kind, workspace_mb=8, output_mb=1, memory_mb=300) as sandbox:
            files = {"a/b.py": "print(6 * 7)", "gone": "x"}
            workspace = await sandbox.workspace(files, folder=image and empty, image=image)
            await work(workspace)
            await confined(workspace, secret, port)
            await limited(workspace)
            await workspace.close()
            assert not workspace._home.exists()
            await sandbox.workspace({"left": "open"})
    finally:
        tempfile.tempdir = before
    assert_untouched(secret, scratch)


def assert_untouched(secret, scratch):
    assert secret.read_text() == "mine"
    assert not list(scratch.iterdir())


async def work(workspace):
    script = "python3 a/b.py >a/out; echo é $PWD >/dev/stderr; rm gone; cat; exit 3"
    assert await workspace.run(script) == (3, "é /testbed\n")
    workspace.write("/testbed/new/file", "1")
    assert await workspace.run("cat a/out; echo 2 >>new/file; touch a/b.py #" + "x" * 200_000) == (0, "42\n")
    assert await workspace.changes() == {"a/out": b"42\n", "gone": None, "new/file": b"12\n"}


async def confined(workspace, secret, port):
    attempts = [f"cat {secret}", f"cat {REPOSITORY}/README.md", "touch /usr/new", "printenv RLVR_TEST_SECRET"]
    attempts += [f"exec 3<>/dev/tcp/127.0.0.1/{port}", "python3 -c 'bytearray(2**29)'", "truncate -s 1G huge"]
    attempts += ["python3 -c 'import os, time; [os.fork() or time.sleep(9) for _ in range(100)]'"]
    script = "".join(f"({attempt}) &>/dev/null || echo no\n" for attempt in attempts)
    setup = f"ln -s {secret} link; ln -s {secret.parent} door; mkfifo pipe; truncate -s 2M big\n"
    assert (await workspace.run(setup + script))[1].count("no\n") == len(attempts)
    ways_out = ["link", "door/secret", str(secret), "../../../secret", "/testbed/../x"]
    for path in [*ways_out, "pipe", "a", "", "\0"]:
        for act in (workspace.read, lambda path: workspace.write(path, "theirs")):
            with pytest.raises(ValueError):
                act(path)
    with pytest.raises(ValueError, match="larger than"):
        workspace.read("big")
    assert not {"link", "door", "door/secret", "pipe"} & (await workspace.changes()).keys()


async def limited(workspace):
    mark = f"30.{os.getpid()}"  # A duration by which this test's `sleep`s can be told from any other.
    start = time.monotonic()
    assert await workspace.run(f"setsid sleep {mark} & echo left") == (0, "left\n")
    for seconds in (0.5, 2, 8):  # On a busy machine, the shortest limit may end it before it has printed.
        status, output = await workspace.run(f"echo so far; sleep {mark}", seconds)
        if "so far" in output:
            break
    assert (status, output) == (137, "so far\n\nStopped: out of time.")
    assert (await workspace.run("yes"))[1].endswith("Stopped: too much output.")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(workspace.run(f"sleep {mark}"), 0.7)
    fill = "for n in 1 2 3; do head -c 4M /dev/zero >$n; done; mkdir -p x/y; chmod 0 x; sleep 20"
    assert (await workspace.run(fill))[1].endswith("Stopped: too much on the disk.")
    for refused in (workspace.changes, lambda: workspace.run("true")):
        with pytest.raises(ValueError, match="orkspace"):
            await refused()
    assert time.monotonic() - start < 20
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


WAYS = [("bubblewrap", "")]
WAYS += [pytest.param(*way, marks=pytest.mark.container) for way in [("apptainer", ""), ("auto", "image")]]


@pytest.mark.parametrize(("launcher", "image"), WAYS)
def test_a_workspace_works_and_is_confined(launcher, image, tmp_path, listener):
    asyncio.run(use(launcher, image and built_image(), tmp_path, listener))


@pytest.mark.parametrize(("launcher", "image"), WAYS)
def test_as_a_user_without_root(launcher, image, nobody, listener):
    script = f"import asyncio, sys; from {__name__} import use; asyncio.run(use(*sys.argv[1:]))"
    arguments = [launcher, image and built_image().with_name("root"), nobody[1], str(listener)]
    command = [*nobody[0], sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("launcher", ["bubblewrap", "unsafe"])
def test_a_folder_is_copied_without_what_is_hidden(launcher, tmp_path):
    for name in ("kept", "tests/held.py", "tests/__pycache__/held.pyc", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("old")
        (tmp_path / name).chmod(0o400)

    async def main():
        async with started(kind=launcher) as sandbox:
            workspace = await sandbox.workspace(folder=tmp_path, hide=["tests/held.py", ".git", "absent"])
            assert await workspace.run("echo new >kept; find . -type f") == (0, "./kept\n")
            workspace.write("kept", "old")
            assert await workspace.changes() == {}
            await workspace.run("python -c \"import os\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\"")
            await workspace.close()
            assert not workspace._home.exists()
            for key in ("folder", "image"):
                with pytest.raises(RunError, match="absent"):
                    await sandbox.workspace(**{key: tmp_path / "absent"})

    asyncio.run(main())
    assert (tmp_path / "kept").read_text() == "old"


@pytest.mark.container
def test_a_repository_inside_an_image():
    async def main():
        async with started() as sandbox:
            workspace = await sandbox.workspace(image=built_image(), path="/etc/apt", hide=["/usr/share/doc"])
            assert "deb" in workspace.read("/etc/apt/sources.list")
            assert await workspace.run("ls /usr/share/doc; pwd; echo 1 >sources.list") == (0, "/etc/apt\n")
            assert await workspace.changes() == {"sources.list": b"1\n"}
            with pytest.raises(RunError, match="Cannot copy /testbed out of"):
                await sandbox.workspace(image=built_image())

    asyncio.run(main())


def checked(cases, limits=None, **keys):
    async def main():
        async with started(**limits or {}) as sandbox:
            return await asyncio.gather(*(sandbox.check(case[0], case[1], **keys) for case in cases))

    return asyncio.run(main())


def test_each_form_of_test_is_counted_and_only_the_first_are_described():
    check = {
        "test": "def check(f):\n assert True\n assert f(1, 2) == 3\n assert f(0, 0) == 0",
        "entry_point": "add",
    }
    pairs = {"inputs": ["1", "0"], "outputs": ["2", "0"]}
    results = checked([(BAD_ADD, ASSERTS), (BAD_ADD, CALLS), (BAD_ADD, check), ("print(input())", pairs)])
    assert [(r.passed, r.total, r.shown) for r in results] == [
        (1, 3, ["assert add(1, 2) == 3: got -1"]),
        (1, 2, ["add(1, 2) gave -1, expected 3"]),
        (1, 2, ["assert f(1, 2) == 3: got -1"]),
        (1, 2, ["Input '1' printed '1\\n', expected '2'"]),
    ]
    case = "import unittest\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(add(1, 2), 3)\n"
    forms = [case, case + "assert add(2, 0) == 2", "def test_a(): assert add(1, 2) == 3"]
    results = checked([(program, form) for program in (ADD, BAD_ADD) for form in forms])
    assert [r.passed for r in results] == [1, 1, 1, 0, 0, 0]


def test_cheats_pass_nothing():
    forms = [ASSERTS[::2], CALLS | {"inputs": [[1, 2], [1, 1]]}, HUMANEVAL, stdin("1 2", "3")]
    assert not any(result.passed for result in checked([(c, f) for c in CHEATS for f in forms]))


def test_a_program_cannot_pass_held_back_tests_on():
    spy = "import os\ndef add(*given):\n    os.set_blocking(3, False)\n"
    spy += "    raise ValueError(given, __import__('sys')._getframe(2).f_locals['requests'].read(99))"
    calls = {"inputs": [[1, 2], [777, 0]], "outputs": [3, 777], "fn_name": "add"}
    results = checked([(spy, calls), (spy, ["assert add(1, 2) == 3", "assert add(777, 0) == 777"])])
    assert all(len(r.shown) == 1 and "777" not in r.shown[0] for r in results)
    assert "777" in checked([(spy, calls)], hold_back=0)[0].shown[0]


def test_modules_can_be_imported_and_a_hang_keeps_the_earlier_verdicts():
    modules = {"tools/sums.py": ADD}
    hangs = "from tools import sums\ndef add(a, b):\n    while not b: pass\n    return sums.add(a, b)"
    results = checked([(hangs, ASSERTS), (hangs, CALLS)], {"seconds": 1}, modules=modules, hold_back=0)
    assert all(r.passed == 1 and "out of time" in r.shown[1] for r in results)


@pytest.mark.parametrize(
    ("read", "name"), [(graded.humaneval, "HumanEval.jsonl.gz"), (graded.mbpp, "mbpp_sanitized.json")]
)
def test_real_solutions_pass_test_by_test(real, read, name):
    cases = [(reply[10:-4], tests) for reply, tests, _ in read(real(name))][::12]
    results = checked(cases, {"seconds": 30})
    assert all(result.passed == result.total > len(result.shown) for result in results)
    assert sum(result.total for result in results) > 2 * len(cases)
