"""ADK's optimizers' private state, the steps of Simple's loop, and a prompt's placeholders."""

import copy
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm

from .lookup import Step, adk_module, require_attribute


def init_with_model(optimizer: Any, config: Any, model: BaseLlm) -> None:
    """Initialize an optimizer with a model object, in place of ADK's constructor.

    That constructor would look the config's model name up in ADK's registry.
    """
    if not isinstance(model, BaseLlm):
        raise TypeError(
            f"model must be a BaseLlm; got {type(model).__name__}. "
            "A model's name goes in the config's optimizer_model"
        )
    # Clients send a request to the model that it names, and ADK takes that from the config.
    optimizer._config = config.model_copy(update={"optimizer_model": model.model})
    optimizer._llm = model
    optimizer._llm_class = lambda **_: optimizer._llm


def with_config(optimizer: Any, config: Any, model: BaseLlm | None) -> Any:
    """Return the optimizer with this config and model. It is a copy if either differs."""
    if model is None and config == config_of(optimizer):
        return optimizer
    clone = copy.copy(optimizer)
    clone._config = config
    if model is not None:
        init_with_model(clone, config, model)
    return clone


def config_of(optimizer: object) -> Any:
    return require_attribute(optimizer, "_config")


class SimpleParts:
    """The private steps of a `SimplePromptOptimizer`, bound to a copy that serves one run."""

    def __init__(self, optimizer: Any, config: object) -> None:
        self.llm: BaseLlm = require_attribute(optimizer, "_llm")
        self._optimizer = copy.copy(optimizer)
        self._optimizer._config = config
        self._propose = require_attribute(self._optimizer, "_generate_candidate_prompt")
        self.score: Step = require_attribute(self._optimizer, "_score_agent_on_batch")
        self.validate: Step = require_attribute(self._optimizer, "_run_final_validation")

    async def propose(self, llm: BaseLlm, best: LlmAgent, best_score: float) -> str:
        """Run ADK's proposal step with `llm` as its model."""
        self._optimizer._llm = llm
        return cast(str, await self._propose(best, best_score))

    def with_steps(self, propose: Step, score: Step, validate: Step) -> Any:
        """Return an optimizer whose loop takes these steps in place of its own."""
        patched = copy.copy(self._optimizer)
        patched._generate_candidate_prompt = propose
        patched._score_agent_on_batch = score
        patched._run_final_validation = validate
        return patched


def placeholders_in(instruction: str) -> dict[str, bool]:
    """Return the names that ADK would fill in, each with whether it is required."""
    templates = adk_module("flows.llm_flows.prompt._instructions_utils")
    is_state_name = require_attribute(templates, "_is_valid_state_name")
    found: dict[str, bool] = {}
    for match in require_attribute(templates, "_TEMPLATE_VAR_PATTERN").finditer(instruction):
        inside = match[0].strip("{}").strip()
        name = inside.removesuffix("?")
        if name.startswith("artifact.") or is_state_name(name):
            found[name] = found.get(name, False) or name == inside
    return found


def without_placeholders(text: str) -> str:
    """Put a backslash before each name in braces, so that ADK leaves it as it is."""
    templates = adk_module("flows.llm_flows.prompt._instructions_utils")
    pattern = require_attribute(templates, "_TEMPLATE_VAR_PATTERN")
    return str(pattern.sub(lambda match: "\\" * bool(placeholders_in(match[0])) + match[0], text))
