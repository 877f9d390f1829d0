"""The log-probabilities of chosen tokens, against torch's own formula."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from rlvr.training import scorer
from rlvr.training.logprobs import logprobs_from_logits
from rlvr.training.update import Updater
from tests.tiny import VOCABULARY, assert_same, gradient_of, make_policy, sample


class Softmaxes(TorchDispatchMode):
    """Counts the softmaxes, each of which passes over all the logits several times."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += "softmax" in function.__name__
        return function(*arguments, **options or {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_chunk_that_is_computed_again_has_torchs_gradient_for_one_softmax_each_way(
    device, dtype, tolerance
):
    torch.manual_seed(0)
    hidden = torch.randn(6, 16, device=device, dtype=dtype, requires_grad=True)
    head = torch.randn(16, 50, device=device, dtype=dtype)
    targets = torch.randint(50, [6], device=device)
    advantages = torch.randn(6, device=device)

    with Softmaxes() as softmaxes:
        picked = checkpoint(
            lambda x: logprobs_from_logits(x @ head, targets, 0.7), hidden, use_reentrant=False
        )
        [gradient] = torch.autograd.grad(picked @ advantages, hidden)
    assert softmaxes.count == 2

    expected = ((hidden @ head).float() / 0.7).log_softmax(-1)[range(6), targets]
    assert torch.equal(picked, expected)
    assert_same(gradient, torch.autograd.grad(expected @ advantages, hidden)[0], tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("more_rows", [False, True])
def test_fused_kernels_give_the_same_at_any_length_and_temperature(device, more_rows):
    def both_passes(tokens, temperature, fused):
        torch.manual_seed(0)
        logits = (10 * torch.randn(tokens, 300, device=device, dtype=torch.bfloat16)).requires_grad_()
        ids = torch.randint(300, [tokens, 4], device=device)
        options = {"entropy": True, "others": ids[:, 1:].clone()} if more_rows else {}
        rows = logprobs_from_logits(logits, ids[:, 0].clone(), temperature, fused=fused, **options)
        return rows, torch.autograd.grad(rows, logits, torch.randn(rows.shape, device=device))[0]

    for stance, tokens, temperature in [("default", 6, 1.0), ("fail_on_recompile", 41, 0.7)]:
        with torch.compiler.set_stance(stance):
            rows, gradient = both_passes(tokens, temperature, fused=True)
        expected_rows, expected_gradient = both_passes(tokens, temperature, fused=False)
        torch.testing.assert_close(rows, expected_rows, atol=1e-4, rtol=0)
        assert_same(gradient, expected_gradient, 1e-2)


def test_fused_kernels_keep_only_the_logits_even_for_the_entropy():
    logits = torch.randn(6, 300, dtype=torch.bfloat16, requires_grad=True)
    ids = torch.randint(300, [6, 4])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        logprobs_from_logits(
            logits, ids[:, 0].clone(), 0.7, entropy=True, others=ids[:, 1:].clone(), fused=True
        )
    assert logits.nbytes <= sum(tensor.nbytes for tensor in saved) < 1.2 * logits.nbytes


def test_fused_kernels_serve_a_head_in_chunks_of_any_size(tiny, monkeypatch):
    monkeypatch.setitem(scorer.LOGITS_PER_CHUNK, "cpu", 3 * VOCABULARY)
    plain, fused = (Updater(make_policy(tiny(), {"mismatch": "none"}, 0.7, lr=0.0)) for _ in range(2))
    fused.learner.scorer.fused_head = True

    for tokens in (21, 22):  # Some chunks are computed again, and the last may have a single token.
        samples = [sample([4, 5], list(range(6, 6 + tokens)))]
        assert_same(gradient_of(fused, samples)[0], gradient_of(plain, samples)[0])

    # A context rank's share of the sampled tokens can be empty.
    logits = torch.zeros(0, VOCABULARY, requires_grad=True)
    logprobs_from_logits(logits, torch.zeros(0, dtype=torch.int64), 1.0, fused=True).sum().backward()
    assert logits.grad.shape == logits.shape
