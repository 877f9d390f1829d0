"""`rlvr init` on what many sites print. SLURM's commands are stand-ins; tests/cluster has a real one."""

import sys

import pytest
import yaml

from rlvr.cli.main import main
from rlvr.cluster import slurm
from rlvr.cluster.site import scratch
from rlvr.cluster.site.gpu_models import recognise
from rlvr.cluster.site.survey import parse_gpus
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.utils.yaml_edit import rewritten
from tests.launching import GRPO


class Site:
    """A made-up cluster, which answers as SLURM's commands do."""

    def __init__(self, config, capsys):
        self.config = config
        self.name = "far"
        self.version = "24.05.4"
        self.nodes = []
        self.partitions = {}
        self.associations = None  # Without any, there is no sacctmgr.
        self.qualities = [{"Name": "normal"}]
        self.refuses = lambda script: False
        self._capsys = capsys

    def node(self, partitions, gres, features="(null)", state="idle", cpus=32, mb=262144, settings=""):
        name = f"n{len(self.nodes)}"
        rows = [f"{name}|{each}|{state}|{cpus}|2|{mb}|{gres}|{features}" for each in partitions.split()]
        self.nodes.append((rows, f"NodeName={name} {settings} Reason=see MemSpecLimit=0"))
        for partition in partitions.split():
            self.partitions.setdefault(partition, "")

    def account(self, name, **columns):
        row = {"Account": name, "User": "me", "QOS": "normal"} | columns
        self.associations = [*(self.associations or []), row]

    def answer(self, command, text="", explain=None):
        if command[0] == "sinfo":
            return "\n".join(row for rows, _ in self.nodes for row in rows)
        if command[0] == "sacctmgr":
            return self._table(command)
        if "sbatch" in command:
            if self.refuses(text):
                raise RunError(explain("sbatch: error: The site's filter says no"))
            return ""
        return {
            "config": f"ClusterName   = {self.name}\nSLURM_VERSION = {self.version}",
            "node": "\n".join(line for _, line in self.nodes),
            "partition": "\n".join(f"PartitionName={name} {rest}" for name, rest in self.partitions.items()),
        }[command[-1]]

    def _table(self, command):
        if self.associations is None:
            raise slurm.missing("sacctmgr")
        words = dict(word.split("=", 1) for word in command if "=" in word)
        if "qos" in command:
            rows = self.qualities
        elif "account" in words:
            rows = [row for row in self.associations if row["Account"] in words["account"].split(",")]
        else:
            rows = [row for row in self.associations if row["User"]]
        return "\n".join("|".join(row.get(key, "") for key in words["format"].split(",")) for row in rows)

    def init(self, *arguments, status=0):
        assert main(["init", *arguments]) == status, self._capsys.readouterr()
        return "".join(self._capsys.readouterr())

    def presets(self, *arguments):
        """Run the command, and compose each preset as a launch would."""
        self.output = self.init("--yes", *arguments)
        files = self.config.glob("compute/*/[!_]*.yaml")
        return {file.stem: composed(f"compute={file.parent.name}/{file.stem}").compute for file in files}


def composed(*overrides):
    return validate(Template.find(GRPO).compose(overrides))


@pytest.fixture
def site(tmp_path, monkeypatch, capsys):
    site = Site(tmp_path / "rlvr", capsys)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SBATCH_ACCOUNT", raising=False)
    monkeypatch.setattr(slurm, "available", lambda: True)
    monkeypatch.setattr(slurm, "run", site.answer)
    return site


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", {}),
        ("gpu", {None: 1}),
        ("gpu:4(S:0-1)", {None: 4}),
        ("gpu:3090:8", {"3090": 8}),
        ("gpu:a100:2(S:0,2),gpu:a100:2(S:1,3),gpu:t4:1", {"a100": 4, "t4": 1}),
        ("gpu:a40:4,mps:a40:400,shard:16,tmpdisk:800G,gpu_mem:no_consume:48G", {"a40": 4}),
        ("gpu:tesla:no_consume:2,gpu:gone:0", {"tesla": 2}),
    ],
)
def test_gpus_are_counted(gres, gpus):
    assert parse_gpus(gres) == gpus


@pytest.mark.parametrize(
    ("gpu_type", "features", "model", "gb"),
    [
        ("l40s", "", "l40s", 48),
        ("nvidia_a100-sxm4-40gb", "", "a100", 40),
        ("A100-80", "", "a100", 80),
        ("nvidia_h100_80gb_hbm3", "", "h100", 80),
        ("h100nvl", "", "h100_nvl", 94),
        ("h100", "h100,h100-nvl", "h100_nvl", 94),
        ("rtxa6000", "", "a6000", 48),
        ("nvidia_rtx_6000_ada_generation", "", "rtx_6000_ada", 48),
        ("mi250x", "", "mi250x", 64),
        ("a100_3g.20gb", "a100,80gb", "a100", 20),
        ("nvidia_h100_80gb_hbm3_1g.10gb", "", "h100", 10),
        ("ampere", "a100,80gb,512gb", "a100", 80),
        (None, "GPU_SKU:V100_SXM2,GPU_MEM:32GB", "v100", 32),
        ("novel", "vram24g", None, 24),
        # Nothing below tells the memory.
        ("a100", "", "a100", None),
        ("h100", "", "h100", None),
        ("a100", "512gb,mem80g,ib100g", "a100", None),
        ("a100", "a100_40g,a100_80g", "a100", None),
        ("a100_1g", "", "a100", None),
        ("a40_mig", "", "a40", None),
        ("a1000", "", None, None),
        ("novel", "64gb", None, None),
        (None, "a10,t4", None, None),
    ],
)
def test_memory_is_known_or_unknown_and_never_guessed(gpu_type, features, model, gb):
    gpu = recognise(gpu_type, frozenset(filter(None, features.split(","))))
    assert (gpu.model, gpu.gb) == (model, gb)


def test_gpus_of_one_type_are_told_apart_by_features_where_that_is_possible(site):
    site.node("gpu", "gpu:a100:1", "ib,a100")
    site.node("gpu", "gpu:a100:1", "ib,a100,a100-80g")
    presets = site.presets()
    assert {name: (job.gpu_gb, job.sbatch) for name, job in presets.items()} == {
        "a100_80gb_1x": (80, {"constraint": "a100-80g"}),
        "a100_1x": (None, {}),
    }
    assert "The memory of a100 is unknown (it is sold with 40 or 80 GB)" in site.output

    assert site.presets("--gpu-memory", "a100=40")["a100_1x"].gpu_gb == 40
    assert site.presets()["a100_1x"].gpu_gb == 40
    assert "up to date" in site.output and "unknown (it is sold" not in site.output


def test_gpus_without_any_name_take_their_partitions(site):
    site.node("fast short", "gpu:3")
    site.node("l40s", "gpu:1")
    site.partitions["short"] = "MaxTime=00:30:00"
    presets = site.presets()
    assert set(presets) == {"fast_1x", "fast_2x", "fast_3x", "l40s_1x"}
    assert presets["l40s_1x"].gpu_gb is None  # A partition's name is no evidence.


def test_a_share_leaves_out_what_the_node_keeps_and_stays_within_the_partitions_limits(site):
    site.node("a", "gpu:a40:4", cpus=64, mb=200_000, settings="CoreSpecCount=2 MemSpecLimit=40000")
    site.node("b", "gpu:l4:2", cpus=64, mb=1)
    site.partitions["b"] = "MaxCPUsPerNode=20 MaxTime=UNLIMITED"
    presets = site.presets()
    assert (presets["a40_4x"].cpus_per_gpu, presets["a40_4x"].memory_gb_per_gpu) == (14, 39)
    assert (presets["l4_2x"].cpus_per_gpu, presets["l4_2x"].sbatch) == (10, {"mem": False})


def test_closed_partitions_and_dead_nodes_are_left_out(site):
    closed = ["State=DRAIN", "ReqResv=YES", "RootOnly=YES", "MinNodes=16", "DenyAccounts=lab", "AllowQos=vip"]
    for number, settings in enumerate([*closed, "Hidden=YES"]):
        site.node(f"p{number}", "gpu:h200:1")
        site.partitions[f"p{number}"] = settings
    for state in ("down*", "drained", "idle*", "future"):
        site.node("open", "gpu:h200:1", state=state)
    site.node("open", "gpu:mi300x:1", state="idle~")  # It is only powered down.
    site.account("lab")
    assert set(site.presets()) == {"mi300x_1x"}
    assert site.output.count("Left out the partition") == len(closed)
    assert "mi300x is AMD's" in site.output
    assert site.presets("--partition", "p6")["h200_1x"].partition == "p6"


def test_limits_are_combined_as_slurm_combines_them(site):
    site.node("gpu", "gpu:h200:8", cpus=128, mb=2_000_000)
    site.partitions["gpu"] = "MaxTime=2-00:00:00 AllowAccounts=faculty"
    site.account("lab", MaxWall="00:20:00", MaxTRES="cpu=24,mem=0.25T")
    site.account("lab", User="", ParentName="faculty", GrpTRES="gres/gpu:h200=4")
    site.qualities = [{"Name": "normal", "MaxWall": "01:30:00", "MinTRES": "gres/gpu=2"}]
    presets = site.presets()
    assert set(presets) == {"h200_2x", "h200_4x"}
    job = presets["h200_4x"]
    assert (job.time_limit_minutes, job.cpus_per_gpu, job.memory_gb_per_gpu) == (90, 6, 64)

    site.version = "22.05.8"  # Then an account's parent did not let it in.
    assert "gpu: it is not open to your accounts" in site.init("--yes", status=1)


def test_another_account_is_charged_only_where_the_users_own_cannot_go(site):
    site.node("cpu", "(null)")
    site.node("gpu", "gpu:a40:1")
    site.account("cpu-grant", Partition="cpu")
    site.account("expired", MaxSubmit="0")
    site.account("gpu-grant")
    presets = site.presets()
    assert composed().user.slurm.account == "cpu-grant"
    assert (presets["cpu"].sbatch, presets["a40_1x"].sbatch) == ({}, {"account": "gpu-grant"})

    assert site.presets("--account", "gpu-grant")["a40_1x"].sbatch == {}
    assert "Choose from: cpu-grant, expired, gpu-grant" in site.init("--account", "x", status=1)


def test_a_cluster_without_gpus_or_accounting(site):
    site.node("all", "(null)", cpus=4, mb=16384)
    site.presets()
    job = composed().compute
    assert (job.partition, job.gpus_per_node, job.cpus_per_gpu, job.memory_gb_per_gpu) == ("all", 0, 4, 16)
    assert "Your accounts are unknown (There is no sacctmgr here)" in site.output


def test_a_sites_own_filter_is_obeyed(site):
    site.node("routed", "gpu:l40s:1")
    site.refuses = lambda script: "--partition" in script or "--mem" in script
    job = site.presets()["l40s_1x"]
    assert (job.partition, job.sbatch) == (None, {"mem": False})

    site.refuses = lambda script: True
    assert "l40s_1x: SLURM refused the job: The site's filter says no." in site.init("--yes", status=1)


@pytest.mark.parametrize("name", ["on", "1e3", "007", "null", "a#b:c", "${oc.env:HOME}", "../../up", "é"])
def test_awkward_names_come_through_unchanged(site, name):
    site.name = name
    site.node(name, f"gpu:{name.replace(':', '')}:1")
    site.account(name.lower())
    site.presets()
    config = composed()
    assert (config.compute.partition, config.user.slurm.account) == (name, name.lower())
    assert config.compute.gpu_type == name.replace(":", "")
    assert [path.name for path in site.config.parent.iterdir()] == ["rlvr"]


def test_nothing_is_written_before_it_is_shown_and_accepted(site, monkeypatch):
    site.node("gpu", "gpu:a40:1")
    output = site.init(status=1)
    assert "gpu_type: a40" in output and "--yes writes these 3 files" in output

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: "")
    site.init(status=1)
    assert not site.config.exists()

    def edit_meanwhile(_):
        site.config.mkdir()
        (site.config / "user.yaml").write_text("compute: local\n")
        return "y"

    monkeypatch.setattr("builtins.input", edit_meanwhile)
    assert "has changed meanwhile" in site.init(status=1)
    assert not (site.config / "compute").exists()

    monkeypatch.setattr("builtins.input", lambda _: "y")
    site.init()
    assert composed("compute=far/a40_1x").compute.gpu_gb == 48


def test_the_users_own_settings_and_comments_stay(site, tmp_path):
    site.node("old", "gpu:a40:1")
    site.account("lab")
    site.init("--yes")
    preset = site.config / "compute/far/a40_1x.yaml"
    preset.write_text(preset.read_text().replace("180", "720 # mine") + "sbatch: {constraint: ib}\n")
    dotfile = tmp_path / "dotfile.yaml"
    dotfile.write_text("# Mine.\nslurm:\n  account: gone # grant\n  qos: normal\ncompute: local\n")
    dotfile.chmod(0o600)
    (site.config / "user.yaml").unlink()
    (site.config / "user.yaml").symlink_to(dotfile)

    site.nodes, site.partitions = [], {}
    site.node("new", "gpu:a40:1")
    job = site.presets()["a40_1x"]
    assert "-partition: old\n+partition: new" in site.output
    assert (job.partition, job.time_limit_minutes, job.sbatch) == ("new", 720, {"constraint": "ib"})
    assert "720 # mine" in preset.read_text()
    assert dotfile.read_text() == "# Mine.\nslurm:\n  account: lab # grant\n  qos: normal\ncompute: local\n"
    assert dotfile.stat().st_mode & 0o777 == 0o600


def test_a_shipped_cluster_keeps_what_we_know_of_it(site):
    site.name = "killarney"
    site.node("gpubase", "gpu:h100:1")
    job = site.presets()["h100_1x"]
    assert (job.gpu_gb, job.model_folder, job.scratch) == (80, "/model-weights", "/scratch/$USER")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--partition", "x"], "Choose from: gpu"),
        (["--scratch", "/nowhere"], "no folder that you can write to"),
        (["--gpu-memory", "a40"], "Write GPU=GB"),
        (["--gpu-memory", "a40=0"], "Write GPU=GB"),
        (["--gpu-memory", "a4=48"], "The kinds are: a40"),
    ],
)
def test_bad_arguments_are_refused(site, arguments, message):
    site.node("gpu", "gpu:a40:1")
    assert message in site.init("--yes", *arguments, status=1)
    assert not site.config.exists()


def test_a_broken_user_file_and_a_machine_without_slurm_are_explained(site, monkeypatch):
    site.config.mkdir()
    (site.config / "user.yaml").write_text("slurm: [")
    assert "user.yaml is not valid YAML" in site.init("--yes", status=1)
    monkeypatch.setattr(slurm, "available", lambda: False)
    assert "There is no SLURM here" in site.init("--yes", status=1)


def test_a_login_nodes_own_disk_is_not_taken_for_scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SCRATCH", "/tmp")
    monkeypatch.setattr(scratch, "is_on_local_disk", lambda folder: not folder.is_relative_to(tmp_path))
    assert scratch.find_scratch() == tmp_path / "scratch"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# a comment",
        "a:\n# a comment\nb:\n",
        "b: {c: 0, z: 1} # a comment\nz: 1",
        "z:\n  - 1\n  - 2\n# a comment\nb:\n    z: |\n      text\n    c: 5\n",
        "# a comment\n{a: 1}\n",
        "# a comment\nz: &shared {c: 1}\nb: *shared\n",
        "---\n# a comment\n",
    ],
)
def test_any_layout_can_be_rewritten(text):
    values = {"a": "no", "b": {"c": [1], "1.5": None}}
    new = rewritten(text, values)
    assert yaml.safe_load(new) == values
    assert ("# a comment" in new) == bool(text)
