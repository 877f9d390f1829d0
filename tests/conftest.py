import functools
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import pytest

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}
for name in [name for name in os.environ if name.startswith("LANGFUSE_")]:
    del os.environ[name]  # Tests must not fill the user's own project.
os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from threads, and crawl on busy cores.

SITE = Path(__file__).parent / "rigs" / "site"
"""Its sitecustomize.py makes Python start faster."""
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the folder of a tiny model of a family. It is shared, so leave it unchanged."""
    from tests.tiny import save_model

    return functools.cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """Return the folder of a tiny vision-language model of a family, with its processor. It is shared too."""
    from tests.tiny_vision import save_vision_model

    return functools.cache(
        lambda family="qwen3_vl": save_vision_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture
def real():
    """Return the path of a real data file."""

    def find(name):
        if not (path := Path(os.environ.get("RLVR_TEST_DATA", "/nowhere"), name)).exists():
            pytest.skip(f"RLVR_TEST_DATA has no {name}")
        return path

    return find


@pytest.fixture
def gsm8k(real):
    return real("gsm8k")


@pytest.fixture
def warnings_log(caplog):
    """Return a function that gives the library's warnings so far."""
    logger = logging.getLogger("rlvr")
    logger.addHandler(caplog.handler)
    yield lambda: "\n".join(dict.fromkeys(r.getMessage() for r in caplog.records if r.levelname == "WARNING"))
    logger.removeHandler(caplog.handler)


def needs(present, what):
    """Skip a test whose real part is missing. CI installs every part, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("RLVR_TEST_ALL") else pytest.skip)(f"needs {what}")


@pytest.fixture(autouse=True, scope="session")
def no_user_config(tmp_path_factory):
    """Keep the user's own default preset and account out of the tests."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(autouse=True, scope="session")
def no_site_slurm(tmp_path_factory):
    """Keep dry runs from asking a site's controller, or DNS for one. A test's cluster has its own file."""
    empty = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    empty.touch()
    os.environ["SLURM_CONF"] = str(empty)


@pytest.fixture(autouse=True, scope="module")
def without_math_verify():
    """Once it is imported, rewards run in other processes, where tests cannot watch them."""
    sys.modules.pop("math_verify", None)


def pytest_collection_modifyitems(items):
    """Begin with the files of cluster tests, so that none of them is left to run alone at the end."""
    quick_files = {item.path for item in items if not item.get_closest_marker("slurm")}
    items.sort(key=lambda item: item.path in quick_files)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("long") and not os.environ.get("RLVR_TEST_LONG"):
        pytest.skip("takes minutes; RLVR_TEST_LONG=1 runs it")
    if item.get_closest_marker("slurm"):
        needs(
            os.geteuid() == 0 and all(map(which, ["slurmd", "slurmdbd", "munged", "mariadbd"])),
            "root and SLURM",
        )
    if item.get_closest_marker("container"):
        needs(
            os.geteuid() == 0 and which("apptainer") and which("debootstrap"),
            "root, Apptainer and debootstrap",
        )
    if item.get_closest_marker("sandbox"):
        needs(which("bwrap"), "bubblewrap")
    if item.get_closest_marker("browser"):
        needs(which("chromium"), "Chromium")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("vllm"):
        runs_here = torch.cuda.is_available() or find_spec("vllm_cpu_rig")
        needs(find_spec("vllm") and runs_here, "vLLM, with a GPU or tests/rigs/vllm-cpu")
    if item.get_closest_marker("sglang"):
        from rlvr.cluster.config import ComputeConfig
        from rlvr.cluster.wrappers import sglang_venv_of

        needs(sglang_venv_of(ComputeConfig()).exists(), "SGLang's environment, or tests/rigs/sglang-cpu")
