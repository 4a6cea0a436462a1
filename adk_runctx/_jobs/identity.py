"""Tells whether saved work belongs to a job, by digests of all that the work depends on."""

from collections.abc import Iterable, Mapping

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.workflow import BaseNode

from .._adk.declarations import declared, declared_model, fields_of
from .._adk.evaluation.fingerprint import cases_digest, criteria_digest
from .._adk.metering.samplers import AnySampler
from .._adk.prompts import instruction_of, prompts_of
from .._adk.seams.gepa import skills_of
from .._adk.tree import nodes_in
from .._core.candidates import ExampleSet, digest
from .legacy import digests as legacy

_RECIPE = "the recipe of the digests"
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
    ) -> None:
        self.seed = prompts_of(seed)
        self._sources = seed, sampler, app
        app_fields = {} if app is None else fields_of(app)
        parts = {
            **parts_of_a_tree(seed),
            "the app's plugins": declared(app_fields.get("plugins")),
            "the app's settings": declared({n: v for n, v in app_fields.items() if "_config" in n}),
            **other_parts,
        }
        self.digests = {
            _RECIPE: "2",
            **{name: digest(part) for name, part in parts.items()},
            **{_NAMES_OF_SETS[each]: cases_digest(sampler, each) for each in example_sets},
            "the criteria": criteria_digest(sampler),
        }

    def changed_parts(self, stored: Mapping[str, str]) -> list[str]:
        """Name the parts that differ from the digests stored with the saved work."""
        ours = self.digests
        if stored and _RECIPE not in stored:
            ours, stored = ours | legacy.first_digests(*self._sources), {**stored, **legacy.IMPLIED}
        return [part for part, digest in stored.items() if ours.get(part, digest) != digest]


def parts_of_a_tree(root: BaseNode) -> dict[str, object]:
    """Return what an agent tree declares, as JSON data, split into the parts that we name."""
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
