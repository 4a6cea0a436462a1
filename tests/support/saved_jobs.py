"""The jobs whose folders `tests/samples/jobs-v1` holds: judged, with a tool, a skill and an app.

Run this file with a folder's name to write such samples with the adk-runctx that is installed.
"""

import asyncio
import json
import os
import pickle
import random
import re
import sys
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.skill_toolset import SkillToolset

from adk_runctx import Job
from support.optimizers import optimizer_for, scored
from support.provider import Answer, Provider
from support.tickets import healthy, role_of, router, ticket_sampler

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
    seed = agent()
    app = App(name="app", root_agent=seed, plugins=[GlobalInstructionPlugin(plugin_text)])
    size = {"num_iterations": 3, "batch_size": 4} if kind == "simple" else {"max_metric_calls": 30}
    optimizer = optimizer_for(kind, optimizer_model="gemini-reflect", **size)
    random.seed(0)  # for Simple's draws
    return Job(optimizer, seed, ticket_sampler(), folder=folder, app=app, **arguments)


async def write_samples(folder):
    for kind in ("simple", "gepa-prompt", "gepa-root"):
        stopped = folder / f"{kind}-stopped"
        await job(kind, stopped, max_total_calls=CALLS_BEFORE_THE_STOP, concurrency=1).run()
        done = await job(kind, folder / f"{kind}-finished", concurrency=1).run()
        (folder / f"{kind}-result.json").write_text(json.dumps(scored(done.result)) + "\n")
    (folder / "gepa-root-receipt.pickle").write_bytes(pickle.dumps(done.receipt))


if __name__ == "__main__":
    with Provider() as provider:
        provider.answer = answer
        os.environ.update(GOOGLE_GEMINI_BASE_URL=provider.url, GOOGLE_API_KEY="dummy")
        asyncio.run(write_samples(Path(sys.argv[1])))
