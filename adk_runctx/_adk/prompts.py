"""Reads the `Prompts` of an agent tree, and builds a tree that has other ones."""

from collections import defaultdict
from types import MethodType
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.tools.skill_toolset import SkillToolset
from google.adk.workflow import BaseNode

from .._core.candidates import Prompts
from .seams.gepa import skills_of
from .tree import N, TreeCopy, copy_with, llm_agents_in, nodes_in

_OTHER_INSTRUCTIONS = ("global_instruction", "static_instruction")


def prompts_of(tree: BaseNode) -> Prompts:
    """Collect every instruction and skill text in a tree."""
    skills = skills_of(tree) if isinstance(tree, LlmAgent) else {}
    agents: dict[str, str] = {}
    for name, agent in (descendants := _named_agents(tree)):
        if isinstance(agent.instruction, str):
            agents[name] = agent.instruction
        skills |= {f"{name}/{skill}": text for skill, text in skills_of(agent).items()}
    for name, node in (*descendants, (tree.name, tree)):
        texts = {kind: getattr(node, kind, "") for kind in _OTHER_INSTRUCTIONS}
        agents |= {f"{name}.{k}": text for k, text in texts.items() if text and type(text) is str}
    return Prompts(instruction_of(tree), skills, agents)


def _named_agents(tree: BaseNode) -> list[tuple[str, LlmAgent]]:
    """Return each `LlmAgent` below the root agent, with its name in `Prompts`.

    ADK copies the agents that a workflow holds, so agents with the same name and texts share one
    name. An agent with that name but other texts is `NAME#2`. If the root agent is an `LlmAgent`,
    agents that have its name are left out.
    """
    versions: defaultdict[str, list[object]] = defaultdict(list)
    named = []
    for agent in llm_agents_in(tree):
        if agent is not tree and not (agent.name == tree.name and isinstance(tree, LlmAgent)):
            texts, known = (instruction_of(agent), skills_of(agent)), versions[agent.name]
            if texts not in known:
                known.append(texts)
            number = known.index(texts) + 1
            named.append((agent.name if number == 1 else f"{agent.name}#{number}", agent))
    return named


def instruction_of(agent: BaseNode) -> str:
    """Return an agent's instruction or, if the instruction is a function, the function's name."""
    instruction = agent.instruction if isinstance(agent, LlmAgent) else ""
    # A function's printed text holds its address, which changes with each process.
    return instruction if isinstance(instruction, str) else getattr(instruction, "__name__", "")


def tree_with(tree: N, prompts: Prompts) -> N:
    """Return a copy of the tree with these texts. A text that `prompts` lacks is unchanged."""
    tree_copy = _IndependentCopy(tree)
    rewritten: N = tree_copy.of(tree)
    texts = [(name, agent, prompts.agents.get(name)) for name, agent in _named_agents(tree)]
    if isinstance(tree, LlmAgent):
        texts.append(("", tree, prompts.prompt))
    for name, original, instruction in texts:
        agent = tree_copy.of(original)
        if instruction not in (None, instruction_of(original)):
            agent.instruction = instruction
        for kind in _OTHER_INSTRUCTIONS:
            if (text := prompts.agents.get(f"{name or tree.name}.{kind}")) is not None:
                setattr(agent, kind, text)
        agent.tools = [_with_skills(tool, prompts, name and f"{name}/") for tool in agent.tools]
    return rewritten


def _with_skills(tool: object, prompts: Prompts, prefix: str) -> object:
    """Return a skill toolset with its texts from `prompts`, or any other tool as it is."""
    if not isinstance(tool, SkillToolset):
        return tool
    texts = [(s, prompts.skills.get(prefix + s.name, s.instructions)) for s in tool.skills]
    if all(skill.instructions == text for skill, text in texts):
        return tool
    skills = [skill.model_copy(update={"instructions": text}) for skill, text in texts]
    return tool.clone_with_updated_skills(skills)


class _IndependentCopy(TreeCopy):
    """A copy that a user may keep and change without affecting the original, as with `clone()`."""

    def __init__(self, tree: BaseNode) -> None:
        super().__init__()
        self._tree = tree
        self._node_ids = set(map(id, nodes_in(tree)))

    def _stand_in_for(self, value: Any) -> Any:
        if isinstance(value, MethodType) and isinstance(value.__self__, BaseAgent):
            # A callback that is a method of an agent in the tree must act on its copy.
            is_in_tree = id(value.__self__) in self._node_ids
            return MethodType(value.__func__, self.of(value.__self__)) if is_in_tree else value
        return super()._stand_in_for(value)

    def _copy_of_agent(self, agent: BaseAgent) -> BaseAgent:
        clone = agent.model_copy()
        vars(clone).update({name: list(v) for name, v in vars(agent).items() if type(v) is list})
        if agent is self._tree:
            clone.parent_agent = None
        return clone

    def _copy_of_object(self, original: object, changed: dict[str, Any]) -> object:
        return copy_with(original, changed)
