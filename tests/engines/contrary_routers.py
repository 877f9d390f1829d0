"""An extension of vLLM's worker, whose routers never choose the second-best expert.

So half of a tiny mixture's choices are not the trainer's. Rounding does the same to a few on a GPU.
"""

import torch
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

select_experts = BaseRouter._select_experts


def select_without_the_second_best(router, hidden_states, router_logits, *arguments, **options):
    second_best = router_logits.topk(2).indices[:, 1:]
    masked = router_logits.scatter(1, second_best, -torch.inf)
    return select_experts(router, hidden_states, masked, *arguments, **options)


class ContraryRouters:
    """Naming this class has each worker import the module."""


BaseRouter._select_experts = select_without_the_second_best
