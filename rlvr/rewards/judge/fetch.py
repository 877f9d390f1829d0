"""Find the files of a judge that we serve. Nothing here imports torch."""

from rlvr.errors import RunError, renamed
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import ModelFiles, fetch_model
from rlvr.rewards.config import JUDGE_KEYS, JudgeConfig


def fetch_judge(
    config: JudgeConfig, pinned: str | None = None, *, site: str | None = None, weights: bool = True
) -> ModelFiles:
    """Fetch the model as the policy's is fetched."""
    with renamed(JUDGE_KEYS):
        wanted = ModelConfig(name=config.model or "", revision=config.revision)
        model = fetch_model(wanted, None if config.revision else pinned, site=site, weights=weights)
    if model.context and config.max_new_tokens >= model.context:
        raise RunError(
            f"judge.max_new_tokens={config.max_new_tokens} leaves no room for a case "
            f"in the model's context of {model.context} tokens. Lower it."
        )
    return model
