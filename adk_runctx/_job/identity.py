"""Tells whether saved work belongs to a job, by digests of all that the work depends on."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.workflow import BaseNode

from .._adk.declarations import (
    declared,
    declared_model,
    derived_configurations,
    field_orders,
    fields_of,
)
from .._adk.evaluation.fingerprint import cases_digest, criteria_digest
from .._adk.metering.samplers import AnySampler
from .._adk.prompts import instruction_of, prompts_of
from .._adk.seams.gepa import skills_of
from .._adk.seams.parts import default_model_of
from .._adk.tree import nodes_in, plainly_held_nodes
from .._core.candidates import ExampleSet, digest
from .._core.errors import BadInput
from .._folder.formats import BEST_PROMPT, BEST_PROMPTS, RECIPE, THE_TEST
from .._folder.migration import WITH_EVENT_IDS

_NAMES_OF_SETS = {"train": "the training cases", "validation": "the validation cases"}


class Identity:
    """A digest of each part of a job, under the name by which a refusal refers to that part.

    `other_parts` are those that are particular to the kind of run, as JSON data.
    """

    def __init__(
        self,
        seed: BaseNode,
        sampler: AnySampler,
        app: App | None,
        other_parts: Mapping[str, object],
        example_sets: Iterable[ExampleSet],
        test: AnySampler | None = None,
    ) -> None:
        self.seed = prompts_of(seed)
        self._sampler = sampler
        app_fields = {} if app is None else fields_of(app)
        parts = {
            **parts_of_a_tree(seed),
            **further_parts_of_a_tree(seed, app),
            "the app's plugins": declared(app_fields.get("plugins")),
            "the app's settings": declared({n: v for n, v in app_fields.items() if "_config" in n}),
            **other_parts,
        }
        self.digests = {
            RECIPE: "2",
            **{name: digest(part) for name, part in parts.items()},
            **{_NAMES_OF_SETS[each]: cases_digest(sampler, each) for each in example_sets},
            "the criteria": criteria_digest(sampler),
        }
        if test is not None:
            self.digests[THE_TEST] = digest(
                [cases_digest(test, "validation"), criteria_digest(test)]
            )

    def require_same_job(self, stored: Mapping[str, str], folder: Path | None) -> None:
        """Raise `BadInput` unless the saved work that has these digests applies to this job."""
        if not (changed := self._changed_parts(stored)):
            return
        job, remedy = "the job", "make a new Job"
        if folder is not None:
            job, remedy = f"the job in {str(folder)!r}", "use a new folder"
            if (folder / BEST_PROMPT).exists() or (folder / BEST_PROMPTS).exists():
                remedy += (
                    ". To start that from this job's best prompts, give this folder to --prompts "
                    "or with_prompts"
                )
        if "the seed prompt" in changed:
            remedy += (
                ". If the instruction changes by itself, as with today's date in it, pin the seed "
                "by starting the job with --prompts FILE or with_prompts"
            )
        raise BadInput(
            f"{' and '.join(changed)} changed since {job} began, so its saved work no longer "
            f"applies: undo the change, or {remedy}"
        )

    def _changed_parts(self, stored: Mapping[str, str]) -> list[str]:
        """Name the parts that differ from the digests stored with the saved work."""
        ours = {THE_TEST: digest(None)} | self.digests
        for name, part in _NAMES_OF_SETS.items():
            if part + WITH_EVENT_IDS in stored:
                ours[part + WITH_EVENT_IDS] = cases_digest(self._sampler, name, with_event_ids=True)
        return [part for part, digest in stored.items() if ours.get(part, digest) != digest]


def parts_of_a_tree(root: BaseNode) -> dict[str, object]:
    """Return what an agent tree declares, as JSON data, split into the parts that we name."""
    nodes = [(node, fields_of(node)) for node in plainly_held_nodes(root)]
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


def further_parts_of_a_tree(root: BaseNode, app: App | None = None) -> dict[str, object]:
    """Return what `parts_of_a_tree` leaves out, and cannot take in without changing its digests."""
    nodes, plain_ids = nodes_in(root), set(map(id, plainly_held_nodes(root)))
    held = [(type(node).__name__, fields_of(node)) for node in nodes if id(node) not in plain_ids]
    agents = [node for node in nodes if isinstance(node, LlmAgent)]
    defaults = [declared_model(model) for model in map(default_model_of, agents) if model]
    schemas = declared([getattr(node, "output_schema", None) for node in nodes])
    configured = [*map(fields_of, nodes), app and app.plugins]
    return {
        "the agents that other objects hold": declared(held),
        "the default model": declared(defaults[:1]),
        "the order of an output schema's fields": list(field_orders(schemas)),
        "the configuration of a tool or plugin": list(derived_configurations(configured)),
    }
