"""Which layouts and back ends a launch refuses, what it counts for each, and which it suggests."""

import re
import subprocess
import sys

import pytest

from rlvr.launch.estimate.needs import GIB
from rlvr.launch.layouts import POLICY, Layouts
from rlvr.models.shape import Shape
from rlvr.training.config import ParallelConfig, TrainConfig
from tests.launch.estimate.models import CONFIGS
from tests.launch.estimate.test_fit import LARGE, QWEN_8B, REACHED_SLURM, about, fixes, parts
from tests.launching import GRPO
from tests.tiny import FAMILIES, OFF_THE_TREE, make_model

NODE = "compute=killarney/h100_8x"
MOE = "model.name=Qwen/Qwen3-30B-A3B"
MOE_EXPERIMENT = ["experiment=qwen3_moe", NODE]
MOE_SIZE = 30_532_122_624 / GIB
"""The published number of parameters, in units of 2**30."""
QWEN_7B = "model.name=Qwen/Qwen2.5-7B-Instruct"
DEEPSPEED = "train.backend=deepspeed"


def layout(**sizes):
    return [f"train.parallel.{kind}={size}" for kind, size in sizes.items()]


def cures(output):
    """Return each set of overrides that a refused layout is told to try."""
    nearest = re.search(r"The nearest layout that works has (.*)\.$", output.strip())
    if nearest:
        return [nearest[1].split()]
    found = re.findall(r"(train\.parallel\.\w+) to ((?:\d+|, | or (?=\d))+)", output)
    return [[f"{key}={size}"] for key, sizes in found for size in re.findall(r"\d+", sizes)]


@pytest.fixture
def deepspeed_at(monkeypatch):
    """Return a function that says whether the launcher's environment has DeepSpeed."""

    def install(*, installed):
        monkeypatch.setattr("rlvr.launch.layouts.find_spec", lambda _: installed)

    return install


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (
            [QWEN_7B, *layout(context=8)],
            "28 attention heads of the policy (qwen2). Set train.parallel.context to 1, 2 or 4.",
        ),
        ([QWEN_7B, *layout(context=7)], "context=7 needs a multiple of 7 GPUs"),
        ([QWEN_7B, *layout(context=2, tensor=4)], "context=2 times tensor=4 does not divide the 28"),
        ([QWEN_8B, *layout(context=4, tensor=4)], "needs a multiple of 16 GPUs"),
        ([QWEN_8B, *layout(expert=2)], "the policy is dense. Set train.parallel.expert to 1."),
        ([QWEN_8B, *layout(tensor=2), "train.lora.rank=8"], "train.lora.rank=0"),
        ([QWEN_8B, *layout(tensor=3, expert=5)], "The nearest layout that works"),
        ([MOE, *layout(tensor=8)], "4 key-value heads"),
        ([MOE, *layout(tensor=4, expert=2)], "1 or a multiple of train.parallel.tensor"),
        ([MOE, *layout(expert=3), "compute.gpus_per_node=6"], "128 experts"),
        ([MOE, *layout(expert=8), DEEPSPEED], "needs train.backend=fsdp2"),
        (["model.name=made-up/Hybrid", *layout(context=8)], "4 heads of the recurrent layers"),
        (["model.name=made-up/Mamba-Hybrid", *layout(context=2)], "needs the token tree"),
        (["model.name=made-up/Unfamiliar-32B", *layout(tensor=2)], "cannot split the policy (unheard_of)"),
        (["model.name=made-up/Unfamiliar-MoE", *layout(expert=2)], "cannot split the experts"),
        (["model.name=made-up/Quantized-32B", *layout(tensor=2)], "use a copy in bf16"),
        (["model.name=made-up/Cohere", *layout(tensor=2)], "use_qk_norm"),
        (
            [QWEN_8B, *layout(context=2), "algorithm=ppo", "algorithm.critic.model=made-up/Reward-135M"],
            "9 attention heads of the critic",
        ),
        (
            [
                QWEN_8B,
                *layout(context=2),
                "stages=[{steps:1},{steps:1,algorithm:{estimator:gae,critic:{model:made-up/Reward-135M}}}]",
            ],
            "9 attention heads of the critic",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_and_each_cure_works(
    overrides, said, run, estimate, deepspeed_at, tmp_path
):
    deepspeed_at(installed=True)
    status, output = run(GRPO, NODE, *overrides)
    assert status == 1 and said in output, output
    assert not (tmp_path / "run").exists()

    workload = estimate(GRPO, NODE, *overrides).workload
    assert cures(output)
    for cure in cures(output):
        changes = {key.rpartition(".")[2]: int(size) for key, size in (each.split("=") for each in cure)}
        assert workload.layouts.objection(workload.config.train.parallel.model_copy(update=changes)) is None


def test_a_teacher_must_suit_the_layout_only_on_the_ranks(run):
    command = ["templates.distillation", "experiment=qwen3", NODE, *layout(context=8), "dry_run=true"]
    command.append("models.teacher.name=Qwen/Qwen2.5-7B-Instruct")
    assert "28 attention heads of the teacher" in run(*command, "models.teacher.replicas=0")[1]
    assert run(*command)[0] == 0


def test_a_dry_run_checks_what_it_can_without_the_model_and_an_evaluation_nothing(run):
    status, output = run(GRPO, NODE, "model.name=made-up/Missing", *layout(context=3), "dry_run=true")
    assert status == 1 and "a multiple of 3 GPUs" in output
    assert run(GRPO, NODE, QWEN_8B, *layout(expert=3), "eval.only=true", "dry_run=true")[0] == 0
    assert "config.json has no" in run(GRPO, NODE, "model.name=made-up/Shapeless", *layout(context=2))[1]


def test_a_layouts_refusal_imports_no_torch(here):
    code = (
        f"import sys, rlvr.launch; rlvr.launch.launch({GRPO!r}, sys.argv[1:]); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, MOE, NODE, *layout(tensor=8), *here]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Set train.parallel.tensor to 1, 2 or 4." in done.stderr and done.stdout.endswith("False\n")


def test_latent_attention_splits_by_its_query_heads():
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    shape = Shape.of(CONFIGS["Qwen/Qwen3-30B-A3B"] | latent | {"model_type": "deepseek_v3"})
    assert Layouts(TrainConfig(), 8, {POLICY: shape}).objection(ParallelConfig(tensor=8)) is None


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"mamba", "rwkv"}))  # Those two have no heads.
def test_the_launcher_knows_which_families_the_trainer_puts_on_the_tree(family):
    config = make_model(family).config.to_dict()
    assert Shape.of(config).trains_as_tree == (family not in OFF_THE_TREE)


def test_deepspeed_is_refused_where_it_is_missing_and_with_compile(run, deepspeed_at):
    command = [GRPO, NODE, QWEN_8B, DEEPSPEED]
    deepspeed_at(installed=False)
    status, output = run(*command)
    assert status == 1 and "uv sync --extra deepspeed" in output
    status, output = run(*command, "dry_run=true")  # That may be on another machine.
    assert status == 0 and "uv sync --extra deepspeed" in output
    assert REACHED_SLURM in run(*command, "compute.wrappers.head=container")[1]

    deepspeed_at(installed=True)
    assert REACHED_SLURM in run(*command, *layout(context=2))[1]
    assert "train.compile needs train.backend=fsdp2" in run(*command, "train.compile=true")[1]


def test_deepspeed_has_a_copy_in_bf16_and_keeps_each_models_gradients(estimate):
    command = [GRPO, NODE, QWEN_8B, DEEPSPEED, "algorithm=ppo"]
    made = estimate(*command)
    update = parts(made, "GPU memory", "update")
    assert update["trainer"] == about(14 * LARGE / 8)
    assert update["gradients"] == about(4 * (update["trainer"] + update["critic"]) / 14)
    assert parts(made, "host memory")["trainer"] == about(12 * LARGE)  # The copy is not offloaded.
    assert "(DeepSpeed)" in made.describe()

    apart = estimate(*command, "rollout.colocate=false", "rollout.replicas=1")
    assert parts(apart, "GPU memory", "rollout")["gradients"] == update["gradients"]


def test_deepspeeds_offload_leaves_the_weights_in_bf16_on_the_gpus(estimate):
    apart = ["rollout.colocate=false", "rollout.replicas=1", "algorithm.kl_coef=0.1"]
    made = estimate(GRPO, NODE, QWEN_8B, DEEPSPEED, "train.cpu_offload=true", *apart)
    update = parts(made, "GPU memory", "update")
    assert update["trainer"] == update["reference"] == about(2 * LARGE / 8)
    assert "gradients" not in update
    host = parts(made, "host memory", "node")
    assert host["trainer"] == about(12 * LARGE) and host["gradients"] == about(8 * LARGE)
    assert "reference" not in host


def test_a_layout_divides_what_is_in_flight_and_not_the_state(estimate):
    def update(**sizes):
        long = ["rollout.max_new_tokens=32000", "train.gradient_checkpointing=true"]
        return parts(estimate(GRPO, NODE, QWEN_8B, *long, *layout(**sizes)), "GPU memory", "update")

    plain, by_context, by_tensor = update(), update(context=4), update(tensor=4)
    assert plain["trainer"] == by_context["trainer"] == by_tensor["trainer"] == about(12 * LARGE / 8)
    assert by_context["activations"] < by_tensor["activations"] < plain["activations"]


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (
            [
                QWEN_8B,
                "compute=killarney/h100_4x",
                "rollout.max_new_tokens=39000",
                "compute.gpu_memory_gb=56",
            ],
            "train.parallel.context=",
        ),
        ([*MOE_EXPERIMENT, *layout(context=1, expert=1)], "train.parallel.context="),
    ],
)
def test_a_layout_that_fits_is_suggested(overrides, named, run, estimate, monkeypatch):
    monkeypatch.setattr("rlvr.launch.estimate.Presets.machines", lambda *_: [])
    output = run(GRPO, *overrides, "dry_run=true")[1]
    (here,) = re.findall(r"It fits here with: .*", output)
    assert named in here and "cpu_offload" not in here
    for fix in fixes(output):
        made = estimate(GRPO, *overrides, *fix)
        assert all(need.fits for need in made.needs), fix
        assert made.workload.layouts.objection(made.workload.config.train.parallel) is None


def test_no_preset_is_suggested_whose_gpus_the_layout_does_not_divide(run):
    """Two H100s would hold this model."""
    output = run(
        GRPO,
        QWEN_8B,
        "compute=killarney/l40s_4x",
        "compute.gpu_memory_gb={l40s:24,h100:80}",
        *layout(context=4),
    )[1]
    assert "preset that fits: compute=killarney/h100_4x" in output


def test_qwen3_30b_a3b_fits_one_node_of_h100s(estimate):
    made = estimate(GRPO, *MOE_EXPERIMENT)
    assert made.workload.understood and made.workload.colocated
    assert all(need.limit and need.fits for need in made.needs if need.resource != "disk")
    assert "30.53 billion parameters on 8 GPUs (context=2, expert=8)" in made.describe()

    update = parts(made, "GPU memory", "update")
    assert update["trainer"] + update["gradients"] == about(16 * MOE_SIZE / 8)
    assert parts(made, "GPU memory", "colocated")["weights"] == about(2 * MOE_SIZE / 4)
    assert parts(made, "disk")["trainer in 3 checkpoints"] == about(3 * 12 * MOE_SIZE)

    host = parts(made, "host memory")
    assert host["trainer"] == about(12 * MOE_SIZE)
    per_token = 48 * 8  # A byte for each of a token's experts, in each layer.
    in_driver = per_token * 64 * (1024 + 8 * 16384) / GIB
    cached_tokens = (4 * 80 - 2 * MOE_SIZE) * GIB / (2 * 48 * 2 * 4 * 128)
    assert host["routed experts"] == about(in_driver + 2 * per_token * cached_tokens / GIB)
    assert "routed experts" not in parts(
        estimate(GRPO, *MOE_EXPERIMENT, "train.router_replay=false"), "host memory"
    )
