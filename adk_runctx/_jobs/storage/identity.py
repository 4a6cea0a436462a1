"""Digests of all that a job's saved work depends on, each under the name that a refusal uses."""

from __future__ import annotations

from collections.abc import Mapping

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.workflow import BaseNode

from ..._adk.declarations import declared, declared_model, fields_of
from ..._adk.evaluation.fingerprint import cases_digest, criteria_digest
from ..._adk.metering.samplers import AnySampler
from ..._adk.prompts import instruction_of, prompts_of
from ..._adk.seams.gepa import skills_of
from ..._adk.tree import nodes_in
from ..._core.candidates import digest
from .first_identity import first_digests
from .folder import Identity


def identity_of(
    seed: BaseNode, sampler: AnySampler, app: App | None, of_the_work: Mapping[str, object]
) -> Identity:
    """`of_the_work` has the parts that are particular to the kind of run, as JSON data."""
    of_the_app = {} if app is None else fields_of(app)
    parts = {
        "the app's plugins": declared(of_the_app.get("plugins")),
        "the app's settings": declared({n: v for n, v in of_the_app.items() if "_config" in n}),
        **of_the_work,
    }
    digests = {name: digest(part) for name, part in (parts_of_a_tree(seed) | parts).items()} | {
        "the training cases": cases_digest(sampler, "train"),
        "the validation cases": cases_digest(sampler, "validation"),
        "the criteria": criteria_digest(sampler),
    }
    return Identity(digests, lambda: digests | first_digests(seed, sampler, app), prompts_of(seed))


def parts_of_a_tree(root: BaseNode) -> dict[str, object]:
    nodes = [(node, fields_of(node)) for node in nodes_in(root)]
    models = [(node, fields.pop("model")) for node, fields in nodes if "model" in fields]
    tools = [(node, fields.pop("tools")) for node, fields in nodes if "tools" in fields]
    own, *others = ((type(node).__name__, fields) for node, fields in nodes)
    own[1].pop("instruction", None)
    return {
        "the seed prompt": [
            instruction_of(root),
            skills_of(root) if isinstance(root, LlmAgent) else {},
        ],
        "the sub-agents": declared(others),
        "the agent's models": declared([(node, declared_model(model)) for node, model in models]),
        "the agent's tools": declared(tools),
        "the agent's settings": declared(own),
    }
