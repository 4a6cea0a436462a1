"""A help desk whose specialist lacks a rule, nested in each way that ADK has. All is simulated.

Each agent's instruction starts with its role. `billing` gets a ticket right only if its prompt has
the rule for the ticket's queue, and each reflection adds the rule for one queue that was missed.
"""

import re

from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow
from pydantic import Field

from adk_runctx import Job
from adk_runctx.testing import reply
from support.agents import calling
from support.local_eval import said, sampler_over
from support.optimizers import optimizer_for


class Desk(BaseLlm):
    model: str = "desk"
    requests: list = Field(default_factory=list)
    """Pairs of a role and a request, as JSON. Copies share this list."""

    async def generate_content_async(self, llm_request, stream=False):
        instruction = llm_request.config.system_instruction or ""
        role = re.search(r"ROLE_(\w+)", instruction)[1] if instruction else "reflection"
        sent = llm_request.model_dump_json(
            include={"contents", "config"}, exclude={"config": {"http_options"}}, exclude_none=True
        )
        self.requests.append((role, sent))
        yield self.answer(role, instruction, llm_request)

    def answer(self, role, instruction, request):
        heard = " ".join(str(each.model_dump(exclude_none=True)) for each in request.contents)
        if role == "reflection":
            return reply(rewritten(request.contents[0].parts[0].text))
        ticket = re.search(r"TICKET_(\w)", heard)
        if role == "front":
            wanted = "billing" if ticket[1] in "ab" else "shipping"
            if answers := re.findall(r"QUEUE_\w", heard):
                return reply(answers[-1])
            if wanted in request.tools_dict:
                return calling(wanted, request=ticket[0])
            return calling("transfer_to_agent", agent_name=wanted)
        if role == "intake":
            return reply(ticket[0])
        queue = ticket[1] if f"RULE_{ticket[1]}" in instruction else "z"
        if "finish_task" in request.tools_dict:
            return calling("finish_task", result=f"QUEUE_{queue}")
        return reply(f"QUEUE_{queue}")

    def asked_as(self, role):
        return [request for each, request in self.requests if each == role]


def rewritten(prompt):
    """Simple shows no case, so there it adds the next rule."""
    current = re.search(r"(?:```|<current_prompt>)\n(.*?)\n(?:```|</)", prompt, re.DOTALL)[1]
    seen = sorted(set(re.findall(r"TICKET_(\w)", prompt))) or "ab"
    missed = [queue for queue in seen if f"RULE_{queue}" not in current]
    return current + "".join(f" RULE_{queue}" for queue in missed[:1])


def agent(name, model="", **fields):
    return LlmAgent(**{"name": name, "instruction": f"ROLE_{name}.", "model": model} | fields)


def in_two_places(llm):
    billing = agent("billing", llm)
    backup = agent("backup", llm, tools=[AgentTool(billing)])
    return agent("front", llm, tools=[AgentTool(billing)], sub_agents=[backup, billing])


def workflow(llm):
    return Workflow(name="flow", edges=[("START", agent("intake", llm), agent("billing", llm))])


def after_an_intake(llm, inner):
    return SequentialAgent(name="line", sub_agents=[agent("intake", llm), inner])


TREES = {
    "transfer": lambda llm: agent("front", llm, sub_agents=[agent("billing", llm)]),
    "an inherited model": lambda llm: agent("front", llm, sub_agents=[agent("billing")]),
    "an agent tool": lambda llm: agent("front", llm, tools=[AgentTool(agent("billing", llm))]),
    "a task": lambda llm: agent("front", llm, sub_agents=[agent("billing", mode="task")]),
    "a single turn": lambda llm: agent(
        "front", llm, sub_agents=[agent("billing", mode="single_turn")]
    ),
    "two places": in_two_places,
    "a sequence": lambda llm: after_an_intake(llm, agent("billing", llm)),
    "in parallel": lambda llm: after_an_intake(
        llm, ParallelAgent(name="both", sub_agents=[agent("billing", llm)])
    ),
    "a loop": lambda llm: after_an_intake(
        llm, LoopAgent(name="twice", max_iterations=2, sub_agents=[agent("billing", llm)])
    ),
    "a workflow": workflow,
    "a workflow in a workflow": lambda llm: Workflow(
        name="outer", edges=[("START", workflow(llm))]
    ),
}


def two_specialists(llm):
    specialists = [agent("billing"), agent("shipping"), agent("legal")]
    return agent("front", llm, sub_agents=specialists)


def desk_sampler(queues="ab"):
    def case(name, number, queue):
        turn = {"user_content": said(f"TICKET_{queue}"), "final_response": said(f"QUEUE_{queue}")}
        # Or the validation cases would be mere copies of the training cases.
        session = {"app_name": "app", "user_id": "user", "state": {"set": name}}
        return EvalCase(eval_id=f"{name}{number}", conversation=[turn], session_input=session)

    names = ("train", "validation")
    by_set = {name: [case(name, *each) for each in enumerate(queues)] for name in names}
    return sampler_over(by_set, {"response_match_score": 1})


def desk_job(llm, root, kind="gepa-prompt", *, queues="ab", config=None, **arguments):
    size = {"max_metric_calls": 80, "reflection_minibatch_size": 2}
    if kind == "simple":
        size = {"num_iterations": 2, "batch_size": 2}
    optimizer = optimizer_for(kind, llm, **size | (config or {}))
    return Job(optimizer, root, desk_sampler(queues), **arguments)
