"""A job's targets: the agents in a tree whose instructions it rewrites.

Every optimizer rewrites only the root of the agent that it is given. So unless the real root is the
only target, the optimizer gets a *stand-in*: a copy of the one target or, for GEPA, a `TargetGroup`
of all the targets. Each candidate is a version of the stand-in. Its texts are put back into the
whole tree before a case runs, and again for the result.
"""

from collections.abc import Iterable

from google.adk.agents import LlmAgent
from google.adk.tools.skill_toolset import SkillToolset
from google.adk.workflow import BaseNode

from .._core.candidates import Prompts, join_names
from .._core.errors import BadInput
from .optimizers.target_group import TargetGroup
from .prompts import instruction_of, prompts_of, tree_with
from .seams.gepa import skills_of
from .tree import N, llm_agents_in

EVERY_AGENT = "*"


def rewritable_agents(tree: BaseNode, names: Iterable[str]) -> dict[str, LlmAgent]:
    """Return the agents with these names, in the tree's order. `*` stands for all of them.

    Raise `BadInput` unless each name means one `LlmAgent` whose instruction is text.
    """
    by_name: dict[str, LlmAgent] = {}
    ambiguous = set()
    for agent in llm_agents_in(tree):
        first = by_name.setdefault(agent.name, agent)
        if (instruction_of(first), skills_of(first)) != (instruction_of(agent), skills_of(agent)):
            ambiguous.add(agent.name)
    with_text = [name for name, agent in by_name.items() if isinstance(agent.instruction, str)]
    rewritable = [name for name in with_text if name not in ambiguous]
    wanted = [each for name in names for each in (with_text if name == EVERY_AGENT else [name])]
    for name in wanted:
        if name not in rewritable:
            problem = f"there is no LlmAgent with a text instruction named {name!r}"
            if name in ambiguous:
                problem = f"two different agents are named {name!r}"
            raise BadInput(f"{problem}; names that would do: {join_names(rewritable) or 'none'}")
    return {name: by_name[name] for name in rewritable if name in wanted}


def tree_with_texts(tree: N, instructions: dict[str, str], skills: dict[str, str]) -> N:
    """Return a copy of the tree with these instructions and skills.

    `instructions` is keyed by agent name, the root agent's too. `skills` is keyed as in `Prompts`.
    """
    root_text = instructions.get(tree.name) if isinstance(tree, LlmAgent) else None
    prompt = instruction_of(tree) if root_text is None else root_text
    return tree_with(tree, Prompts(prompt, skills, instructions))


class Targets:
    """The agents that a job rewrites, and the mapping between the tree and their stand-in.

    `names` is the user's `targets` argument. With `None`, the target is the root if that is an
    `LlmAgent`, and otherwise every `LlmAgent`. Only an optimizer that `rewrites_several_agents`
    can take more than one.
    """

    def __init__(
        self, tree: BaseNode, names: Iterable[str] | None, *, rewrites_several_agents: bool
    ) -> None:
        self.root = tree
        self.is_the_default = names is None
        self._uses_target_group = rewrites_several_agents
        if names is None and isinstance(tree, LlmAgent):
            self._agents = {tree.name: tree}
        else:
            self._agents = rewritable_agents(tree, _target_names(names))
        self.names = list(self._agents)
        if not self.names:
            raise BadInput(f"{tree.name!r} holds no LlmAgent with a text instruction to rewrite")
        if len(self.names) > 1 and not rewrites_several_agents:
            raise BadInput(
                "only the GEPA optimizers can rewrite several agents: use one of them, or name one "
                f"target of these: {join_names(self.names)}"
            )
        self.is_root_only = isinstance(tree, LlmAgent) and self.names == [tree.name]

    @property
    def texts(self) -> list[str]:
        """The targets' instructions and skills in the seed."""
        return list(self.texts_by_name(with_skills=True).values())

    def texts_by_name(self, *, with_skills: bool) -> dict[str, str]:
        """The same by their names in `Prompts.texts`."""
        texts = {}
        for name, agent in self._agents.items():
            own = "" if agent is self.root else name
            texts[own] = instruction_of(agent)
            for skill, text in skills_of(agent).items() if with_skills else ():
                texts[f"skill {own and f'{own}/'}{skill}"] = text
        return texts

    def require_text_instruction(self) -> None:
        """Raise `BadInput` if the instruction is a function, as no built-in optimizer takes one."""
        if not all(isinstance(agent.instruction, str) for agent in self._agents.values()):
            raise BadInput(
                f"the agent {self.root.name!r} has no text instruction to rewrite, only a function:"
                " write it as text with {state} placeholders, or name another agent as the target"
            )

    def traced_agents(self, tree: BaseNode) -> dict[str, str]:
        """Return the agents whose steps go into a reflection request, with their texts in `tree`.

        If the root agent is the only target there are none, and the request is exactly ADK's.
        """
        if self.is_root_only:
            return {}
        prompts = prompts_of(tree)
        return {name: prompts.agents.get(name, prompts.prompt) for name in self.names}

    def agent_for_optimizer(self) -> LlmAgent:
        """Return the agent to hand to the optimizer: the root agent, or the stand-in."""
        first = self._agents[self.names[0]]
        if self.is_root_only:
            return first
        if not self._uses_target_group:
            return tree_with(first, prompts_of(first))
        members = [
            LlmAgent(
                name=name,
                instruction=agent.instruction,
                tools=[tool for tool in agent.tools if isinstance(tool, SkillToolset)],
            )
            for name, agent in self._agents.items()
        ]
        return TargetGroup(name="the_targets_of_a_job", sub_agents=[*members])

    def with_added(self, candidate: LlmAgent, text: str) -> LlmAgent:
        """Return a version of the stand-in with `text` after the instruction of its one target."""
        if not text:
            return candidate
        if isinstance(candidate, TargetGroup):
            members = [self.with_added(each, text) for each in candidate.members.values()]
            return TargetGroup(name=candidate.name, sub_agents=[*members])
        return candidate.clone(update={"instruction": instruction_of(candidate) + text})

    def tree_for(self, candidate: LlmAgent) -> BaseNode:
        """Return the whole tree with the texts of `candidate`, a version of the stand-in."""
        if self.is_root_only:
            return candidate
        if isinstance(candidate, TargetGroup) and candidate.instruction:
            raise ValueError("with targets, GEPA's agent only holds them: rewrite its sub_agents")
        members = (
            candidate.members if isinstance(candidate, TargetGroup) else {self.names[0]: candidate}
        )
        skills = {
            skill if self._agents[name] is self.root else f"{name}/{skill}": text
            for name, member in members.items()
            for skill, text in skills_of(member).items()
        }
        instructions = {name: instruction_of(member) for name, member in members.items()}
        return tree_with_texts(self.root, instructions, skills)


def _target_names(names: Iterable[str] | None) -> list[str]:
    """Turn the user's `targets` argument into a non-empty list of names."""
    if names is None or isinstance(names, str):
        return [EVERY_AGENT if names is None else names]
    given = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in given):
        raise TypeError(f"targets must be agents' names, or {EVERY_AGENT!r}")
    if not given:
        raise BadInput("targets is empty: name an agent, or leave it out")
    return given
