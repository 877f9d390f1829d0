"""Every shipped experiment, and every command in the docs, fits the preset that goes with it."""

import re
import shlex

import pytest

from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch.estimate.needs import GIB
from rlvr.runtime.run_paths import settings_hash
from tests.launching import GRPO
from tests.test_house import PAGES, ROOT

EXPERIMENTS = sorted(ROOT.glob("templates/**/experiment/[!_]*.yaml"))
LAPTOP_MEMORY = 16 * GIB


def commands(page):
    """List a page's launches and evaluations, each as its template and its overrides."""
    found = []
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"(?m)^(?:uv run|\./run_in_\w+\.sh) (.*)", text):
        match shlex.split(line, comments=True):
            case ["python", "-m", module, *overrides] if module.endswith(".launch"):
                found.append((module.removesuffix(".launch").replace("mine", GRPO), overrides))
            case ["rlvr", "eval", _, *overrides] if found and "model.name=RUN/final" in overrides:
                # The run is that of the command before.
                package, trained = found[-1]
                if any(map(names_a_preset, overrides)):
                    model = validate(Template.find(package).compose(trained)).model.name
                    found.append((package, [*overrides, "eval.only=true", f"model.name={model}"]))
    return found


def names_a_preset(override):
    return override.startswith("compute=") and override != "compute=local"


@pytest.mark.parametrize("file", EXPERIMENTS, ids=lambda file: file.stem)
def test_an_experiment_fits_the_preset_that_its_readme_names(file, estimate, run):
    readme = file.parents[1] / "README.md"
    own = [command for command in commands(readme) if f"experiment={file.stem}" in command[1]]
    assert own, "The README has no command for it."
    package, overrides = own[-1]
    if file.stem == "safe":  # It is for a laptop, and has the cost model that the command before it trains.
        needs = estimate(package, *overrides, "cost.name=made-up/Reward-135M").needs
        assert next(need for need in needs if need.resource == "host memory").total < LAPTOP_MEMORY
        return

    assert any(map(names_a_preset, overrides)), "The README names no preset for it."
    status, output = run(package, *overrides, "dry_run=true")
    assert status == 0 and "#SBATCH --gres=gpu:" in output
    update, *others, disk = estimate(package, *overrides).needs
    assert all(need.limit and need.fits for need in [update, *others]), output

    text = " ".join(readme.read_text().split())
    assert f"needs {update.total / GIB:.0f} GiB of" in text
    assert f" {disk.total / GIB:.0f} GiB of disk" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_fit_their_presets(page, estimate):
    for package, overrides in commands(page):
        if any(map(names_a_preset, overrides)):
            assert [need for need in estimate(package, *overrides).needs if not need.fits] == [], overrides


def test_a_teacher_counts_on_the_ranks_or_in_its_own_jobs(estimate, run):
    command = ["templates.distillation", "experiment=qwen3", "compute=killarney/h100_8x"]
    weights = 2 * 32.76e9
    on_ranks = estimate(*command, "models.teacher.replicas=0").needs[0]
    assert on_ranks.parts["teacher"] == pytest.approx(weights / 8, rel=0.01)

    update, *others = estimate(*command).needs
    replica = next(need for need in others if need.place == "for a teacher's replica")
    assert "teacher" not in update.parts and replica.parts["weights"] == pytest.approx(weights / 2, rel=0.01)
    assert "It queues 2 of this models.teacher job" in run(*command, "dry_run=true")[1]

    too_small = ["models.teacher.replica.args.tensor_parallel_size=1", "compute=killarney/l40s_4x"]
    status, output = run(*command[:2], *too_small, "dry_run=true")
    assert status == 1 and "for a teacher's replica" in output


def test_every_shipped_preset_of_a_cluster_knows_its_gpus():
    template = Template.find(GRPO)
    for name in set(template.choices("compute")) - {"local", "generic/gpu_1x"}:
        assert validate(template.compose([f"compute={name}"])).compute.gpu_gb in (48, 80, 192), name


def test_the_sizes_of_gpus_and_servers_do_not_change_which_run_a_command_finds():
    """The hashes are those that the commands had before presets and experiments had those keys."""
    hashes = {
        (GRPO, "experiment=gsm8k"): "5bff335b",
        ("templates.rl.rlvr.coding_agent", "experiment=deepswe"): "509ad4b6",
    }
    for (package, experiment), expected in hashes.items():
        values = Template.find(package).compose(
            [experiment, "compute=killarney/h100_8x", "compute.check_fit=false"]
        )
        assert settings_hash(validate(values)) == expected


def test_the_manual_shows_what_is_printed(run):
    shown = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/memory.md").read_text())
    _, fitting = run(GRPO, "experiment=gsm8k", "compute=killarney/l40s_1x", "dry_run=true")
    _, refused = run(GRPO, "experiment=gsm8k", "compute=bon_echo/a40_1x")
    assert shown[0] in fitting
    assert shown[1] in refused
    assert (
        shown[2]
        in run(
            GRPO,
            "experiment=qwen3_moe",
            "compute=killarney/h100_8x",
            "train.parallel.tensor=8",
            "train.parallel.context=1",
        )[1]
    )
