"""Small runs of the three optimizers, all of one shape: three proposals, each an improvement."""

import threading
from contextlib import asynccontextmanager

import anyio
from google.adk.agents import LlmAgent
from google.adk.models.llm_request import LlmRequest
from google.adk.optimization import gepa_root_agent_optimizer as adk_root
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk_prompt
from google.adk.optimization import simple_prompt_optimizer as adk_simple
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.skill_toolset import SkillToolset
from google.genai import types

import adk_runctx
from adk_runctx.testing import ScriptedModel, ScriptedSampler

SEED = "Be helpful."
MODEL_CALLS = 3
SAMPLER_CALLS = {"simple": 5, "gepa-prompt": 10, "gepa-root": 10}
STOCK = {
    "simple": adk_simple.SimplePromptOptimizer,
    "gepa-prompt": adk_prompt.GEPARootAgentPromptOptimizer,
    "gepa-root": adk_root.GEPARootAgentOptimizer,
}


def config_for(kind, **fields):
    if kind == "simple":
        return adk_simple.SimplePromptOptimizerConfig(
            **{"num_iterations": 3, "batch_size": 3} | fields
        )
    # The seed's validation is 2 evaluations, and each accepted proposal 3 + 3 + 2.
    fields = {"max_metric_calls": 26} | fields
    if kind == "gepa-prompt":
        return adk_prompt.GEPARootAgentPromptOptimizerConfig(**fields)
    return adk_root.GEPARootAgentOptimizerConfig(**fields)


def optimizer_for(kind, model=None, config=None, **fields):
    ours = getattr(adk_runctx, STOCK[kind].__name__)
    return ours(config or config_for(kind, **fields), model=model)


def seed_agent(**fields):
    return LlmAgent(**{"name": "agent", "instruction": SEED} | fields)


def skilled_agent():
    skills = [
        Skill(frontmatter=Frontmatter(name=name, description=name), instructions=f"Do {name}.")
        for name in ("refunds", "billing")
    ]
    return seed_agent(tools=[SkillToolset(skills=skills)])


async def optimize(kind, run, model=None, sampler=None, agent=None, **fields):
    optimizer = optimizer_for(kind, model or ScriptedModel(), **fields)
    return await optimizer.optimize(
        agent or seed_agent(), sampler or ScriptedSampler(), run_context=run
    )


def scored(result):
    return [(a.optimized_agent.instruction, a.overall_score) for a in result.optimized_agents]


def prompts(result):
    return [prompt for prompt, _ in scored(result)]


def at_call(number, action):
    """An `on_call` hook that acts in one sampler call."""
    return lambda n: action() if n == number else None


def raising(error):
    def action(*args, **kwargs):
        raise error

    return action


def request(text="Hello", **fields):
    return LlmRequest(
        contents=[types.Content(role="user", parts=[types.Part(text=text)])], **fields
    )


async def ask(llm, stream=False):
    return [r async for r in llm.generate_content_async(request(model=llm.model), stream)]


class Gate:
    """A step at which a model or sampler waits until the test lets it go on."""

    def __init__(self):
        self.reached = anyio.Event()
        self.opened = anyio.Event()
        self.interrupted = False

    async def __call__(self, *_):
        self.reached.set()
        try:
            await self.opened.wait()
        except anyio.get_cancelled_exc_class():
            self.interrupted = True
            raise


async def until_cancel_requested(run):
    while not run.cancel_requested:
        await anyio.lowlevel.checkpoint()


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("adk-runctx")]


@asynccontextmanager
async def nothing_left_running():
    before = {task.id for task in anyio.get_running_tasks()}
    yield
    assert our_threads() == []
    assert [task for task in anyio.get_running_tasks() if task.id not in before] == []
