"""Tells which cases two samplers have in common, whatever their ids."""

from __future__ import annotations

from .evaluation.fingerprint import content_digest
from .metering.samplers import AnySampler, ids_in, local_evals_in
from .seams.evaluation import local_eval_set


def short_digests(sampler: AnySampler, example_set: str) -> dict[str, str]:
    """Return one for each id of a `LocalEvalSampler`. Another sampler's cannot be seen."""
    wanted = set(ids_in(sampler, example_set))
    sets = (local_eval_set(local, example_set) for local in local_evals_in(sampler))
    cases = (case for each in sets for case in each.eval_cases if case.eval_id in wanted)
    return {case.eval_id: content_digest(case)[:12] for case in cases}
