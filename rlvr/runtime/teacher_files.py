"""Find the teacher's files, and refuse a teacher that cannot score the policy's tokens."""

import logging
from typing import Any

from rlvr.config.schema import Config
from rlvr.errors import RunError, renamed
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import ModelFiles, fetch_model, model_identity, pinned_commit
from rlvr.runtime.trained_models import trained_model

log = logging.getLogger(__name__)

KEY = "models.teacher.name"


def find_teacher(
    config: Config, policy: ModelFiles, known: dict[str, Any], *, weights: bool = True
) -> ModelFiles | None:
    """Find the teacher, if the run has one. Nothing here imports torch.

    Args:
        config: Names the teacher.
        policy: The student's files.
        known: The `run.json` of an earlier launch, whose hub commit is kept. Empty for a new run.
        weights: With False, only the teacher's config and tokenizer are downloaded.
    """
    settings = config.models.teacher
    if not settings.name or config.eval.only:
        return None

    with renamed({"model.name": KEY, "model.revision": "models.teacher.revision"}):
        name = model_identity(trained_model(settings.name))
        is_pinned = known.get("teacher") == name and not settings.revision
        pinned = pinned_commit(known, "teacher_revision") if is_pinned else None
        wanted = ModelConfig(name=name, revision=settings.revision)
        # It is given the policy's token ids, and so needs no chat template.
        teacher = fetch_model(wanted, pinned, site=config.compute.model_folder, weights=weights, chat=False)

    _check_vocabulary(teacher, policy)
    _check_context(config, teacher, policy)
    is_tempered = any(stage.rollout.temperature != 1 for stage in config.by_stage)
    if is_tempered and weights and not config.supervised:  # A launch comes here first without the weights.
        log.warning(
            "The teacher scores at a temperature of 1, so the student learns to match it when sampled at "
            "rollout.temperature. Set that to 1, unless you will sample the student so."
        )
    return teacher


def _check_vocabulary(teacher: ModelFiles, policy: ModelFiles) -> None:
    """Refuse a teacher to which any id of the policy's means something else. It may have more tokens."""
    theirs = _tokens_by_id(teacher)
    for token_id, token in sorted(_tokens_by_id(policy).items()):
        if theirs.get(token_id) != token:
            to_teacher = repr(theirs[token_id]) if token_id in theirs else "nothing"
            raise RunError(
                f"{KEY}: {teacher.name} has another vocabulary than the policy. Token {token_id} is "
                f"{token!r} to the policy, and {to_teacher} to it. Choose a teacher of the policy's family."
            )

    # Embeddings are often padded beyond the tokenizer, and the policy can sample any of its rows.
    rows = teacher.text_config.get("vocab_size", 0)
    policy_rows = policy.text_config.get("vocab_size", 0)
    if rows < policy_rows:
        raise RunError(
            f"{KEY}: {teacher.name} has a vocabulary of {rows} tokens, and the policy can sample "
            f"{policy_rows}. Choose a teacher with at least as many."
        )


def _tokens_by_id(model: ModelFiles) -> dict[int, str]:
    """Return a model's vocabulary, with its special tokens."""
    from tokenizers import Tokenizer

    file = model.folder / "tokenizer.json"
    if not file.is_file():
        raise RunError(
            f"{KEY}: the vocabularies cannot be compared, since {model.name} has no tokenizer.json. "
            "Write one into a copy of it, with AutoTokenizer's save_pretrained."
        )
    vocabulary = Tokenizer.from_file(str(file)).get_vocab(with_added_tokens=True)
    return {token_id: token for token, token_id in vocabulary.items()}


def _check_context(config: Config, teacher: ModelFiles, policy: ModelFiles) -> None:
    """Refuse a teacher that could be given more tokens than it takes."""
    if not teacher.context:
        return
    room = teacher.context
    if config.models.teacher.replicas:
        room -= 1  # vLLM samples a token after those that it scores.

    for stage in config.by_stage:
        rollout = stage.rollout
        if stage.supervised:
            key = "train.max_tokens"
            most = room
            longest = stage.train.max_tokens
        else:
            key = "rollout.max_prompt_tokens"
            most = room - rollout.max_new_tokens
            longest = rollout.max_prompt_tokens and rollout.max_prompt_tokens + rollout.max_new_tokens

        limits = [limit for limit in (longest, policy.context) if limit]
        if not limits or min(limits) > room:
            cure = f"Set {key} to {most} or less." if most > 0 else "Lower rollout.max_new_tokens."
            raise RunError(f"{KEY}: {teacher.name} can score {room} tokens, and may be given more. {cure}")
