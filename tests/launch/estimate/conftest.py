import pytest

from rlvr.config.functions import Functions
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch import launch
from rlvr.launch.estimate import Estimate
from rlvr.runtime.plan import Models
from rlvr.runtime.run_paths import directory_of
from tests.launch.estimate.models import write_site


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"))


@pytest.fixture
def here(site, tmp_path, monkeypatch):
    """Overrides for a login node with the models' configs, no SLURM, no GPU and a disk of unknown size."""
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("RLVR_IMAGE", str(site / "made-up/Shapeless/config.json"))
    monkeypatch.setattr("rlvr.launch.estimate.verdict.room_on_disk", lambda *_: None)
    monkeypatch.setattr("rlvr.launch.submit.load_data", lambda *_: None)
    return [f"compute.model_folder={site}", f"run.dir={tmp_path / 'run'}"]


@pytest.fixture
def estimate(here):
    """Return a function from a template and a command line to its estimate."""

    def make(package, *overrides):
        template = Template.find(package)
        config = validate(template.compose([*here, *overrides]))
        grader = Functions.load(config, template).grader
        models = Models.find(config, grader, {})
        return Estimate.make(config, directory_of(config, template), models, grader.tools.models)

    return make


@pytest.fixture
def run(here, capsys):
    """Return a function that launches, and gives the exit status and all that was printed."""

    def run(package, *overrides):
        status = launch(package, [*here, *overrides])
        return status, "".join(capsys.readouterr())

    return run
