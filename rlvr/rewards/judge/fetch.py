"""Find the files of a judge that the run serves. Nothing here imports torch."""

from rlvr.errors import RunError, renamed
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import ModelFiles, fetch_model
from rlvr.rewards.config import JUDGE_KEYS, JudgeConfig


def fetch_judge(
    config: JudgeConfig, pinned: str | None = None, *, site: str | None = None, weights: bool = True
) -> ModelFiles:
    """Fetch the judge's model as the policy's is fetched, and check that its context has room for a prompt.

    Args:
        config: The `judge` section.
        pinned: The commit that the run started with. `judge.revision` overrides it.
        site: The cluster's folder of models, `compute.model_folder`.
        weights: Whether to download the weights too.
    """
    if config.revision:
        pinned = None
    with renamed(JUDGE_KEYS):
        wanted = ModelConfig(name=config.model or "", revision=config.revision)
        model = fetch_model(wanted, pinned, site=site, weights=weights)

    if model.context and config.max_new_tokens >= model.context:
        raise RunError(
            f"judge.max_new_tokens={config.max_new_tokens} leaves no room for a prompt "
            f"in the model's context of {model.context} tokens. Lower it."
        )
    return model
