"""Tells which cases two samplers have in common, whatever their ids."""

from __future__ import annotations

from .evaluation.fingerprint import content_digest
from .metering.samplers import AnySampler, ids_in, local_eval_cases


def short_digests(sampler: AnySampler, example_set: str) -> dict[str, str]:
    """Return a digest of each case's contents, by id. Only a `LocalEvalSampler` shows them."""
    cases = local_eval_cases(sampler, example_set, ids_in(sampler, example_set))
    return {case.eval_id: content_digest(case)[:12] for case in cases}
