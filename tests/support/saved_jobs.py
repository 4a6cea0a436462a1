"""The jobs whose folders and pickles `tests/samples` holds. `write_samples` runs them."""

import random
import re
from functools import partial

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.skill_toolset import SkillToolset

import adk_runctx
from adk_runctx import Job
from support import trees
from support.optimizers import optimizer_for
from support.provider import Answer
from support.tickets import healthy, role_of, router, ticket_job, ticket_sampler

CALLS_BEFORE_THE_STOP = 23


def look_up(ticket: str) -> str:
    """Looks a ticket up."""
    return ticket


def answer(exchange):
    """Each proposal adds the next rule, also where the request shows no case, as Simple's."""
    if role_of(exchange) != "reflect":
        return healthy(exchange)
    known = len(set(re.findall(r"RULE_\w", exchange.text)))
    return Answer("Route. " + " ".join(f"RULE_{queue}" for queue in "abcd"[: known + 1]))


def agent():
    skill = Skill(frontmatter=Frontmatter(name="tone", description="Tone"), instructions="Smile.")
    return router(
        tools=[look_up, AgentTool(LlmAgent(name="advisor")), SkillToolset(skills=[skill])],
        sub_agents=[LlmAgent(name="refunds", instruction="Handle refunds.")],
        generate_content_config={"temperature": 0.5},
    )


def job(kind, folder, *, plugin_text="Be brief.", **arguments):
    """A judged job whose agent has a tool, a skill, a sub-agent and an app."""
    seed = agent()
    app = App(name="app", root_agent=seed, plugins=[GlobalInstructionPlugin(plugin_text)])
    size = {"num_iterations": 3, "batch_size": 4} if kind == "simple" else {"max_metric_calls": 30}
    optimizer = optimizer_for(kind, optimizer_model="gemini-reflect", **size)
    random.seed(0)  # for Simple's draws
    return Job(optimizer, seed, ticket_sampler(), folder=folder, app=app, **arguments)


def plain_job(**arguments):
    """A job with no folder, whose agent can be pickled."""
    return ticket_job(concurrency=1, **arguments)


def tested_job():
    return plain_job(test=ticket_sampler(queues="bcdabc"))


def job_with_two_targets(folder, **arguments):
    llm = trees.Desk()
    root, targets = trees.two_specialists(llm), ["billing", "shipping"]
    return trees.desk_job(llm, root, queues="abcd", targets=targets, folder=folder, **arguments)


def comparison(folder, **arguments):
    sides = router(instruction="Route. RULE_a"), router(instruction="Route. RULE_b RULE_c")
    return adk_runctx.Comparison(*sides, ticket_sampler(), repeats=2, folder=folder, **arguments)


JOBS = {
    **{kind: partial(job, kind) for kind in ("simple", "gepa-prompt", "gepa-root")},
    "targets": job_with_two_targets,
    "comparison": comparison,
}
