"""Tensor and expert parallelism: split a model's weights by transformers' plans, a layer at a time.

transformers would do this in `from_pretrained`, with a mesh and an FSDP2 of its own. Here its plans are
applied later, to a model that has been read by shards and probed unsplit. The modules still take and give
plain tensors.

Each weight is then of one of three kinds. FSDP2 shards it among the ranks that compute with the same part:

    a matrix   split over the tensor ranks   sharded over the data and context ranks
    experts    split over the expert ranks   sharded over the ranks that have the same experts
    the rest   whole, as norms and routers   sharded over all ranks

Tensor ranks each compute the same gradient for the rest. It is averaged too, so they cannot drift apart.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import DTensor, Shard
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from rlvr.errors import RunError
from rlvr.training.config import ParallelConfig
from rlvr.training.families import EXPERT_FAMILIES, TENSOR_FAMILIES
from rlvr.training.mesh import Mesh

Plan = dict[str, str]
"""transformers' style of parallelism, such as `colwise`, by the name of a module or a weight."""


class ModelSplitter:
    """Splits one model as `train.parallel` says. Every rank makes one, and calls `split` in the same order.

    Raises:
        RunError: The model cannot be split so. The launcher checks the same, if it has the config.
    """

    def __init__(self, model: Any, parallel: ParallelConfig, mesh: Mesh) -> None:
        assert mesh.matrices and mesh.experts
        check_fits(model, parallel)
        self._model = model
        self._tensor_mesh = mesh.matrices["tensor"]
        self._expert_mesh = mesh.experts["expert"]
        self._matrix_sharding = _fsdp_common.FSDPMeshInfo(mesh.matrices["fsdp"], shard_mesh_dim=0)
        self._expert_sharding = _fsdp_common.FSDPMeshInfo(mesh.experts["fsdp"], shard_mesh_dim=0)

        self._tensor_plan: Plan = _tensor_plan(model) if parallel.tensor > 1 else {}
        self._expert_plan: Plan = model._expand_parallel_plan(model.ep_plan)  # A dense model's is empty.

        # This has a linear layer multiply plain tensors, which transformers does by itself only if it is
        # quantized. DTensor would plan each product anew for each new number of tokens, and keep the plans.
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module._hf_quantized_needs_local_tp = True  # pyright: ignore[reportArgumentType]

    def split(self, module: nn.Module) -> None:
        """Split what is not yet split of a layer, or of the model. Those weights must be whole."""
        # transformers splits a head and an embedding as two weights, and ties them afterwards.
        tied_names = _tied_names(module)
        for name in tied_names:
            weight = module.get_parameter(name)
            _set_weight(module, name, nn.Parameter(weight.detach(), weight.requires_grad))

        inside = set(module.modules())
        apply_tensor_parallelism(self._model, self._tensor_mesh, self._take(self._tensor_plan, inside))
        # By default, a pass without gradients may take another path. Its rounding would show in the ratios.
        expert_plan = self._take(self._expert_plan, inside)
        apply_expert_parallelism(self._model, self._expert_mesh, self._tensor_mesh, expert_plan, "all_to_all")

        for name, first_name in tied_names.items():
            _set_weight(module, name, module.get_parameter(first_name))

    # The result's type is quoted so that an older torch, such as that of a ROCm image, can import this file.
    def sharding_of(self, weight: nn.Parameter) -> "_fsdp_common.ShardPlacementResult | None":
        """Tell FSDP2 among which ranks to shard a weight. None stands for all of them."""
        if not isinstance(weight, DTensor):
            return None
        return _fsdp_common.ShardPlacementResult(
            Shard(0), self._expert_sharding if is_experts(weight) else self._matrix_sharding
        )

    def _take(self, plan: Plan, modules: set[nn.Module]) -> Plan:
        """Remove from a plan the rules for some modules and for their weights, and return those rules."""
        names = set()
        for name, module in self._model.named_modules():
            if module in modules:
                names.add(name)
                names.update(weight_name for weight_name, _ in module.named_parameters(name, recurse=False))
        return {name: plan.pop(name) for name in list(plan) if name in names}


def is_experts(weight: Tensor) -> bool:
    """Tell whether a weight is a layer's stack of experts, split over the expert ranks."""
    return isinstance(weight, DTensor) and "expert" in (weight.device_mesh.mesh_dim_names or ())


def _tensor_plan(model: Any) -> Plan:
    """Return a model's plan for tensor parallelism, with a rule for each layer in place of its `*`."""
    plan = dict(model.tp_plan)
    # A norm of the queries or the keys sees only this rank's heads, so its gradient must be summed over the
    # ranks. transformers' plan lacks that rule where the norms are an option, as in GLM-4.5.
    for name, style in model.tp_plan.items():
        if name.endswith((".q_proj", ".k_proj")) and style == "colwise":
            plan.setdefault(name.removesuffix("proj") + "norm", "replicated_with_grad_allreduce")
    return model._expand_parallel_plan(plan)


def _tied_names(model: nn.Module) -> dict[str, str]:
    """Map each further name of a tied weight to its first name."""
    first_names = {weight: name for name, weight in model.named_parameters()}
    everyone = model.named_parameters(remove_duplicate=False)
    return {name: first_names[weight] for name, weight in everyone if name != first_names[weight]}


def _set_weight(model: nn.Module, name: str, weight: nn.Parameter) -> None:
    """Replace the weight that has this dotted name."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, weight)


def check_fits(model: Any, parallel: ParallelConfig) -> None:
    """Refuse a model that the layout would split wrongly, or not at all."""
    config = model.config.get_text_config()
    family = config.model_type
    if any("lora_" in name for name, _ in model.named_parameters()):
        raise RunError(
            "train.lora.rank does not combine with train.parallel.tensor or train.parallel.expert. "
            "Set those to 1: FSDP2 still shards the model."
        )

    if parallel.tensor > 1:
        if family not in TENSOR_FAMILIES:
            raise RunError(f"train.parallel.tensor cannot split a {family} model. Set it to 1.")
        if family == "cohere" and config.use_qk_norm:  # It has a norm for each head, which no plan splits.
            raise RunError("train.parallel.tensor cannot split a cohere model with use_qk_norm. Set it to 1.")
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if heads % parallel.tensor:
            raise RunError(f"train.parallel.tensor must divide the {family} model's {heads} key-value heads.")

    if not model.ep_plan:
        return
    if family not in EXPERT_FAMILIES:
        raise RunError(f"train.parallel.expert cannot split a {family} model's experts. Set it to 1.")
    if parallel.expert_ranks % parallel.tensor or 1 < parallel.expert < parallel.tensor:
        raise RunError("train.parallel.expert must be 1, or a multiple of train.parallel.tensor.")
    for name, style in model._expand_parallel_plan(model.ep_plan).items():
        if style != "grouped_gemm":
            continue
        experts = len(model.get_parameter(name))
        if experts % parallel.expert_ranks:
            raise RunError(
                f"The {family} model's {experts} experts cannot be split among {parallel.expert_ranks} "
                "ranks. Change train.parallel.expert or train.parallel.tensor."
            )
