"""Refuse the settings that cannot be combined with a policy that sees images. Nothing here imports torch."""

from rlvr.config.schema import Config
from rlvr.errors import RunError
from rlvr.models.vision_families import VISION_FAMILIES, why_no_images
from rlvr.runtime.plan import Models


def check_vision(config: Config, models: Models) -> None:
    """Refuse a run that cannot train its vision-language model. `Layouts` has the rules for splitting one."""
    for section, model in [(config.rollout, models.policy), (config.judge, models.judge)]:
        if model and model.vision and section.engine == "sglang":
            raise RunError(
                f"{model.name} sees images, which SGLang is not sent. "
                f"Set {section.server.section}.engine to vllm or embedded."
            )

    train = config.train
    if not models.policy.vision:
        if not train.freeze_vision:
            raise RunError(f"train.freeze_vision=false has no effect: {why_no_images(models.policy.family)}")
        return

    if train.lora.rank and not train.freeze_vision:
        raise RunError(
            "train.freeze_vision=false needs train.lora.rank=0: adapters go into the language model only."
        )
    if train.backend == "deepspeed":
        raise RunError(
            "A model that sees images needs train.backend=fsdp2: under ZeRO-3, a rank without an image would "
            "leave the others waiting in the vision tower."
        )
    if config.replays_routers:
        raise RunError("train.router_replay does not serve a model that sees images. Unset it.")
    if config.algorithm.is_scalar("policy"):
        raise RunError("A reward model is not shown images. Train it from a language model.")
    if models.critics:
        raise RunError(
            "The critics of a policy that sees images start as the policy. "
            "Set algorithm.critic.model and algorithm.critic.cost_model to null."
        )

    if models.teacher and models.teacher.family not in VISION_FAMILIES:
        raise RunError(
            f"models.teacher.name: {models.teacher.name} cannot see the policy's images. "
            "Choose a teacher of the policy's family."
        )
