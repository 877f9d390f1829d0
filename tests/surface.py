"""The public surface. `python -m tests.surface` records new names, and writes the two references."""

import argparse
import dataclasses
import inspect
import json
from itertools import groupby
from pathlib import Path

import rlvr
from rlvr.cli.main import make_parser
from rlvr.cli.new import templates
from rlvr.config.schema import config_keys
from rlvr.config.template import Template
from rlvr.rewards.grader import BUILDERS, BUILT_IN
from tests.reference import api_reference

RECORD = Path(__file__).parent / "compatibility" / "surface.txt"


def surface():
    """Return a line for each name, argument, key, choice and flag that users may rely on."""
    lines = [f"key {key}" for key in config_keys()] + [f"template {name}" for name in templates()]
    lines += [f"reward {name}" for name in [*BUILT_IN, *BUILDERS]]
    grpo = Template.find("templates.rl.rlvr.grpo")
    lines += [
        f"{group}={name}" for group in ("algorithm", "benchmark", "compute") for name in grpo.choices(group)
    ]
    for name in rlvr.__all__:
        members = {name: (value := getattr(rlvr, name))}
        if inspect.isclass(value):
            members |= {f"{name}.{key}": member for key, member in vars(value).items() if key[0] != "_"}
            if not dataclasses.is_dataclass(value):  # The run makes these.
                members[name] = None
        for path, member in members.items():
            parameters = inspect.signature(member).parameters if callable(member) else []
            lines += [f"name {path}", *(f"argument {path} {n} {p}" for n, p in enumerate(parameters))]
    (commands,) = (
        action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for name, parser in commands.choices.items():
        lines += [f"command {name} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest]]
    return set(lines)


def config_reference():
    """Return docs/config.md."""
    lines = [
        "# Config reference",
        "",
        "Generated from the config's models by `python -m tests.surface`. A template or an",
    ]
    lines += ["`algorithm=` may set other defaults; a launch's `--help` shows those."]
    keys = sorted(config_keys().items(), key=lambda item: "." in item[0])
    for section, own in groupby(keys, lambda item: item[0].rpartition(".")[0].partition(".")[0]):
        lines += ["", f"## {section or 'Top level'}", "", "| key | default | meaning |", "|---|---|---|"]
        for key, field in own:
            value = "required" if field.is_required() else field.get_default(call_default_factory=True)
            default = value if field.is_required() else f"`{json.dumps(value)}`"
            lines.append(
                f"| `{key}` | {default} | {' '.join(field.description.split()).replace('|', '&#124;')} |"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path("docs/config.md").write_text(config_reference())
    Path("docs/reference.md").write_text(api_reference())
    RECORD.write_text("\n".join(sorted(surface().union(RECORD.read_text().splitlines()))) + "\n")
