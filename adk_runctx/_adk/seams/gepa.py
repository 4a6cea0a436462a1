"""ADK's adapters, prompts and keys for the gepa engine."""

import functools
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization import gepa_root_agent_optimizer as root_module
from google.adk.optimization import gepa_root_agent_prompt_optimizer as prompt_module
from google.adk.skills import Skill
from google.adk.tools.skill_toolset import SkillToolset
from google.genai import types

from .lookup import adk_module, require_attribute

Candidate = dict[str, str]
Reflect = Callable[[Any], str]

CASE_DATA_KEY = "eval_data"
"""Where both adapters put the sampler's data for a case, in an example for a reflection."""
LOCAL_EVAL_DATA_KEYS = ("invocations", "conversation_scenario")
"""The keys of a `LocalEvalSampler`'s data for a case."""
SKILL_TEXT_IN_A_RESULT = re.compile(r"""\{["']skill_name["']: \S+ ["']instructions["']: .*""")
"""Matches what the `load_skill` tool returns, printed as JSON or as a dict."""


class _InlineLoop:
    """Takes the place of the asyncio loop that ADK's adapters post their sampler calls to.

    It runs the coroutine immediately, in GEPA's thread. So ADK's `evaluate` works unchanged with
    no asyncio loop, provided that the sampler blocks and never suspends.
    """

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        callback()

    def create_task(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        done: Future[Any] = Future()
        try:
            coroutine.send(None)
        except StopIteration as returned:
            done.set_result(returned.value)
        return done


class GepaParts:
    """The private functions and classes that ADK's `GEPARootAgentPromptOptimizer` runs on.

    The constructor looks them up, so an unsupported ADK fails before anything is spent.
    """

    module: Any = prompt_module
    result_type: type[Any] = prompt_module.GEPARootAgentPromptOptimizerResult
    next_component = "round_robin"
    """GEPA's `module_selector`. ADK uses this default."""
    _prompt_key_name = "_AGENT_PROMPT_NAME"

    def __init__(self, optimizer: object) -> None:
        shared = adk_module("optimization._gepa_utils")
        self.generate_reflection = require_attribute(shared, "generate_reflection_response")
        self._static_instruction = require_attribute(shared, "require_static_instruction")
        self.prompt_key = require_attribute(self.module, self._prompt_key_name)
        create_adapter_class = require_attribute(self.module, "_create_agent_gepa_adapter_class")
        self._adapter_class = _adapter_class(create_adapter_class)
        self.llm_class: Callable[..., BaseLlm] = require_attribute(optimizer, "_llm_class")

    def adapter(self, agent: LlmAgent, blocking_sampler: object, reflect: Reflect) -> Any:
        """Build ADK's adapter, through which GEPA evaluates candidates and reflects on them."""
        return self._adapter_class(agent, blocking_sampler, _InlineLoop())

    def seed(self, agent: LlmAgent) -> Candidate:
        """Return an agent's texts as a GEPA candidate."""
        return {self.prompt_key: self._static_instruction(agent)}

    def literal_components(self, agent: LlmAgent) -> set[str]:
        """Return the keys of the texts in which ADK fills no `{placeholder}`."""
        return set()

    def agent(self, initial: LlmAgent, candidate: Candidate) -> LlmAgent:
        """Return a copy of `initial` that has a candidate's texts."""
        return initial.clone(update={"instruction": candidate[self.prompt_key]})

    def reflection_config(self, config: Any) -> Any:
        """Return the generation config that ADK would send with a reflection request."""
        return require_attribute(self.module, "_with_gemini_4_thinking_level")(
            config.model_configuration,
            model=config.optimizer_model,
            default_thinking_config=require_attribute(self.module, "_DEFAULT_THINKING_CONFIG"),
            thinking_level=types.ThinkingLevel.HIGH,
        )


class GepaSkillParts(GepaParts):
    """The same for `GEPARootAgentOptimizer`, which also rewrites skills."""

    module = root_module
    result_type = root_module.GEPARootAgentOptimizerResult
    _prompt_key_name = "_AGENT_PROMPT_KEY"

    def __init__(self, optimizer: object) -> None:
        super().__init__(optimizer)
        self._skill_key = require_attribute(self.module, "_SKILL_KEY_TEMPLATE")
        self._build_agent = require_attribute(self.module, "_create_agent_from_candidate")

    def adapter(self, agent: LlmAgent, blocking_sampler: object, reflect: Reflect) -> Any:
        return self._adapter_class(agent, blocking_sampler, _InlineLoop(), reflect)

    def seed(self, agent: LlmAgent) -> Candidate:
        skills = {self._skill_key.format(skill_name=n): t for n, t in skills_of(agent).items()}
        return skills | super().seed(agent)  # GEPA takes the components in this order

    def reflection_config(self, config: Any) -> Any:
        return config.model_configuration

    def literal_components(self, agent: LlmAgent) -> set[str]:
        literal = (s for s in _skills(agent) if not s.frontmatter.metadata.get("adk_inject_state"))
        return {self._skill_key.format(skill_name=skill.name) for skill in literal}

    def agent(self, initial: LlmAgent, candidate: Candidate) -> LlmAgent:
        return cast(LlmAgent, self._build_agent(initial, candidate))


def skills_of(agent: LlmAgent) -> dict[str, str]:
    """Return each skill's instructions, by its name."""
    return {skill.name: skill.instructions for skill in _skills(agent)}


def _skills(agent: LlmAgent) -> list[Skill]:
    toolsets = [tool for tool in agent.tools if isinstance(tool, SkillToolset)]
    return [skill for toolset in toolsets for skill in toolset.skills]


@functools.cache
def _adapter_class(create: Callable[[], type[Any]]) -> type[Any]:
    """Call ADK's factory only once, since each call defines a new class."""
    return create()
