"""`rlvr init` on a real SLURM whose names are not ours."""

import sys

import pytest

from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.config.schema import validate
from rlvr.config.template import Template
from tests.cluster.rig import RIGS, started
from tests.launching import GRPO, metrics

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def other_site():
    with started("dbd", RIGS / "slurm" / "other_site.sh") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))  # It is on the same kind of disk as the scratch folder.


def composed(*overrides):
    return validate(Template.find(GRPO).compose(overrides))


def test_init_and_one_launch_train_with_no_file_edited(other_site, tiny, tmp_path):
    output = other_site.rlvr("init", "--yes", SINFO_PARTITION="debug")
    assert "Left out the partition physics: it is not open to your accounts" in output
    assert "Left out the partition mending: its state is DOWN" in output
    assert "The memory of quokka_9 is unknown" in output

    found = {}
    for file in (tmp_path / "config/rlvr/compute/north_star").glob("[!_]*.yaml"):
        job = composed(f"compute=north_star/{file.stem}").compute
        size = (job.cpus_per_gpu, job.memory_gb_per_gpu, job.gpu_gb)
        found[file.stem] = (job.partition, job.gpu_type, *size, job.sbatch)
    assert found == {
        # The node keeps 23,000 of its 515,000 MB. The partition's QOS allows two GPUs.
        "h200_1x": ("accel-long", "nvidia_h200", 24, 120, 141, {}),
        "h200_2x": ("accel-long", "nvidia_h200", 24, 120, 141, {}),
        "h200_4x": ("scavenge", "nvidia_h200", 24, 120, 141, {"qos": "low"}),
        "a100_80gb_1x": ("accel-long", None, 6, 92, 80, {"constraint": "GPU_MEM:80GB"}),
        "a100_80gb_2x": ("accel-long", None, 6, 92, 80, {"constraint": "GPU_MEM:80GB"}),
        "quokka_9_1x": ("scavenge", "Quokka+9", 8, 62, None, {"qos": "low"}),
        "quokka_9_2x": ("scavenge", "Quokka+9", 8, 62, None, {"qos": "low"}),
        "3g_40gb_1x": ("scavenge", "3g.40gb", 8, 62, 40, {"qos": "low"}),
    }

    # The launch names no preset, account or folder. The rest only shrinks the run.
    small = [
        f"model.name={tiny()}",
        "device=cpu",
        "train.steps=2",
        "eval.limit=0",
        "rollout.max_new_tokens=4",
    ]
    other_site.run(sys.executable, "-m", f"{GRPO}.launch", *small)
    assert other_site.run("squeue", "-h", "-o", "%P %a %b") == "accel-long 0042 gres:gpu:nvidia_h200:1\n"
    (run,) = tmp_path.glob("rlvr/runs/grpo-*")
    other_site.finish(run)
    assert [line["step"] for line in metrics(run)] == [1, 2]


def test_another_account_leads_to_another_partition_with_its_limits(other_site):
    other_site.rlvr("init", "--yes", "--account", "yes", "--gpu-memory", "Quokka+9=20")
    config = composed("compute=north_star/quokka_9_2x")
    job = config.compute
    assert config.user.slurm.account == "yes"
    assert (job.partition, job.time_limit_minutes, job.gpu_gb, job.sbatch) == ("2024", 120, 20, {})
    assert job.memory_gb_per_gpu == 31  # 8 CPUs, with at most 4,000 MB for each

    # sbatch takes a job that is over a limit, and never starts it. So each preset's job must really run.
    jobs = []
    for name in Template.find(GRPO).choices("compute"):
        if name.startswith("north_star/"):
            options = sbatch_options(composed(f"compute={name}").compute, config.user.slurm, name)
            script = Submission(options, "python3", RIGS).script("true")
            flags = [line.removeprefix("#SBATCH ") for line in script.splitlines() if "#SBATCH" in line]
            jobs.append(f"sbatch --wait {' '.join(flags)} -o /dev/null --wrap true & ")
    assert len(jobs) == 8
    other_site.run(
        "timeout", "120", "bash", "-ec", "".join(jobs) + "for job in $(jobs -p); do wait $job; done"
    )


def test_a_cluster_without_accounting_gets_presets_from_its_partitions(cluster_without_accounting):
    output = cluster_without_accounting.rlvr("init", "--yes")
    assert "Your accounts are unknown (sacctmgr failed:" in output
    assert "The memory of a100 is unknown (it is sold with 40 or 80 GB)" in output
    config = composed()
    assert (config.compute.gpu_type, config.compute.gpu_gb, config.user.slurm.account) == ("l40s", 48, None)
