"""What becomes of the fields of a request that the gateway does not act on.

One that cannot change the reply passes in silence. One that constrains the reply is refused, since the agent
relies on the constraint. Any other, known or not, is ignored with one warning in a run.
"""

import logging
from functools import cache
from typing import Any

from rlvr.rollout.protocol import RequestError, is_empty
from rlvr.rollout.session import Sampling, calling_agent

log = logging.getLogger(__name__)

HARMLESS = {
    # Billing, routing and records.
    *("user", "metadata", "store", "service_tier", "safety_identifier", "storage_routing", "priority"),
    *("request_id", "session_id", "inference_geo", "user_profile_id", "workspace_id", "billing_policy"),
    *("anthropic_version", "anthropic_beta", "betas", "diagnostics"),
    # Caches and speed.
    *("cache_control", "cache_salt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("prediction", "speed", "stream_options", "eager_input_streaming"),
    # What clients send back with an earlier reply.
    *("id", "annotations", "citations", "signature", "caller", "parsed", "parsed_output"),
    "provider_specific_fields",
}
"""These cannot change a reply, at whatever depth of a request they are."""

NO_EFFECT: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "top_k": [-1, 0],
    "min_p": [0],
    "min_tokens": [0],
    "ignore_eos": [False],
    "best_of": [1],
    "echo": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "add_generation_prompt": [True],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "background": [False],
    "truncation": ["disabled"],
    "verbosity": ["medium"],
    "text.verbosity": ["medium"],
    "thinking.type": ["enabled", "adaptive"],
    "tools.strict": [False],
    "tools.defer_loading": [False],
    "image_url.detail": ["auto"],
}
"""The values with which a field asks for what the gateway does anyway."""

CONSTRAINTS = {
    *("guided_choice", "guided_json", "guided_regex", "guided_grammar", "structured_outputs"),
    *("structural_tag", "allowed_token_ids", "regex", "ebnf", "grammar"),
}
"""The fields by which vLLM, SGLang and llama.cpp restrict the tokens of a reply."""

SDK_DEFAULTS = {"reasoning_effort": "none", "verbosity": "low", "tools.strict": True}
"""The Agents SDK sends these unasked. They are noted in the run's log, and are no cause for a warning."""

_THINKING = "the chat template decides on thinking, by model.template_args"
REASONS = {
    "temperature": "rollout.temperature holds, or in an evaluation eval.temperature",
    "top_p": "training samples from all tokens, and an evaluation by eval.top_p",
    "seed": "each call's seed follows from the run's",
    "top_logprobs": "only the sampled tokens' log-probabilities are known",
    "tools.strict": "no token is constrained, so a call may not fit its schema",
    "image_url.detail": "model.processor_args decides how large an image is",
    "functions": "offer them as `tools`",
    "chat_template_kwargs": "set model.template_args instead",
    "reasoning": _THINKING,
    "reasoning_effort": _THINKING,
    "thinking.type": _THINKING,
    "thinking.budget_tokens": "only the whole reply has a limit",
}
OTHER_REASON = "docs/gateway.md lists what it honours"


class IgnoredFields:
    """Says which fields are ignored, once for each."""

    def __init__(self) -> None:
        self._log_once = cache(log.log)

    def check(self, unread: dict[str, Any], sampling: Sampling) -> None:
        """Warn of those of a request's `unread` fields that would change its reply, or refuse it."""
        no_effect = NO_EFFECT | {"temperature": [sampling.temperature], "top_p": [sampling.top_p]}
        for name, value in unread.items():
            if is_empty(value) or name.rpartition(".")[2] in HARMLESS or value in no_effect.get(name, []):
                continue
            if name in CONSTRAINTS:
                raise RequestError(
                    f"{name}: the gateway constrains no token, since the trainer could not match its "
                    "probability. Ask for the form in the prompt, or with response_format.",
                    "unsupported_parameter",
                )
            is_sdk_default = calling_agent.get() and SDK_DEFAULTS.get(name) == value
            level = logging.DEBUG if is_sdk_default else logging.WARNING
            reason = REASONS.get(name, OTHER_REASON)
            self._log_once(level, f"The gateway ignores `{name}` in the agent's requests: {reason}.")
