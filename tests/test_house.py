"""The library's imports point one way, and the manual says what the code does."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from rlvr.cli.main import make_parser
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch import launch
from tests.reference import api_reference
from tests.surface import config_reference
from tests.tiny import save_model

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("templates/**/*.md")]


def test_imports_point_down_the_table_in_the_architecture():
    table = (ROOT / "docs/architecture.md").read_text().partition("| module | job |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)/?`", row.split("|")[1]) for row in table.splitlines()[2:]]
    levels = {name: level for level, names in enumerate(rows) for name in names}
    upward = []
    for file in (ROOT / "rlvr").rglob("*.py"):
        if (own := file.relative_to(ROOT / "rlvr").parts[0].removesuffix(".py")).startswith("__"):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and (parts := (node.module or "").split("."))[0] == "rlvr":
                names = parts[1:2] or [alias.name for alias in node.names]
                upward += [f"{file.name} -> {name}" for name in names if levels[name] < levels[own]]
    assert not upward


def test_the_references_are_current():
    assert (ROOT / "docs/config.md").read_text() == config_reference(), "Run `python -m tests.surface`."
    assert (ROOT / "docs/reference.md").read_text() == api_reference(), "Run `python -m tests.surface`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere_and_its_commands_are_accepted(
    page, tiny, tiny_vision, tmp_path, monkeypatch
):
    monkeypatch.setattr("rlvr.launch.submit.load_data", lambda *_: None)  # The files are the reader's own.
    dry = ["dry_run=true", f"run.dir={tmp_path / 'run'}"]
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
    for line in re.findall(r"(?m)^uv run (.*)", text.replace("\\\n", " ")):
        match shlex.split(line, comments=True):
            case ["rlvr", *arguments]:
                assert make_parser().parse_known_args(arguments)[0].function
            case ["python", "-m", module, *arguments] if module.endswith(".launch"):
                package = module.removesuffix(".launch").replace("mine", "templates.rl.rlvr.grpo")
                if "runs/reward" in line or "runs/safe" in line:  # These need the models of earlier commands.
                    assert validate(Template.find(package).compose(arguments))
                else:
                    model = tiny_vision() if package.endswith(".vision") else tiny()
                    if "experiment=qwen3_moe" in arguments:  # Its layout has to divide these.
                        sizes = {"num_experts": 8, "num_attention_heads": 8, "num_key_value_heads": 4}
                        model = save_model(tmp_path / "mixture", "qwen3_moe", **sizes)
                    assert launch(package, [*arguments, *dry, f"model.name={model}"]) == 0, line
            case ["python", "-m", module, *_]:
                assert (ROOT / f"{module.replace('.', '/')}.py").exists()


def test_the_reading_guide_names_what_its_files_define():
    guide = (ROOT / "docs/reading-guide.md").read_text()
    stops = re.findall(r"(?m)^\| \[.*?\]\((.*?)\): (.*?) \|", guide)
    assert len(stops) > 20
    for file, names in stops:
        code = (ROOT / "docs" / file).read_text()
        for name in re.findall(r"\w+", names):
            assert re.search(rf"(def|class) {name}\b", code), (file, name)


def test_no_group_has_a_possessive_quantifier():
    """Debian 12's Python 3.11.2 matches `(?:x)*+` wrongly, and rewards with it. `(?>(?:x)*)` is safe."""
    sources = [path for folder in ("rlvr", "templates") for path in (ROOT / folder).rglob("*.py")]
    assert sources and not [path for path in sources if re.search(r"\)[*+?]\+", path.read_text())]
