"""Follow the laptop's part of docs/tutorial.md, on a tiny model."""

import re
import shlex
import sys
from pathlib import Path

from rlvr.cli.main import main
from rlvr.launch import launch
from tests.manual import DOCS, apply_diff, blocks

LAPTOP, _, CLUSTER = (DOCS / "tutorial.md").read_text().partition("## 6. Go to a cluster")


def commands(script):
    """Return the words after `uv run` on each line."""
    lines = [shlex.split(line) for line in script.splitlines()]
    assert all(words[:2] == ["uv", "run"] for words in lines)
    return [words[2:] for words in lines]


def follow(model, folder, monkeypatch, only_edits=False):
    """Run each command in a folder, and make each edit to the file that the text has named last."""
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # An edit can come within the same second.

    Path("docs").symlink_to(DOCS)

    file = None
    for language, content, before in blocks(LAPTOP):
        for name in re.findall(r"`(mine/[\w.]+)`", before):
            file = Path(name)

        if language == "diff":
            apply_diff(file, content)
        elif language == "text":  # It shows the start of the data, or what a command prints.
            assert "question" not in content or (DOCS / "stock.csv").read_text().startswith(content)
        elif language == "python":
            file.write_text(content)
        elif "rlvr new" in content:
            run(*commands(content))
            use_model(model)
        elif not only_edits:
            for words in commands(content):
                run(words)


def use_model(model):
    config = Path("mine/config.yaml")
    text = config.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    config.write_text(f"{text}device: cpu\nprecision: fp32\n")


def run(words):
    try:
        if words[0] == "rlvr":
            assert main(words[1:]) == 0, words
        else:
            assert words[:3] == ["python", "-m", "mine.launch"]
            assert launch("mine", words[3:]) == 0, words
    finally:  # The next command imports the template again, as a new process would.
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]
