"""`metered_sampler`, and helpers that look inside samplers which wrap other samplers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import SamplingResultT
from google.adk.optimization.sampler import Sampler

from ..._budgets.root import bound_keys
from ..._runtime.batch import Batch
from ..._runtime.log import logger
from ..._runtime.sampler_calls import sampler_call
from .. import deriving
from ..seams.evaluation import is_local_eval, local_eval_set
from .agents import metered_tree
from .local_eval import with_metered_evaluation
from .log_filter import filter_refusal_logs

AnySampler = Sampler[Any]


class SamplerWrapper(Sampler[SamplingResultT]):
    """Base of our wrapping samplers. It delegates all but `sample_and_score` to `inner`."""

    def __init__(self, inner: Sampler[SamplingResultT]) -> None:
        self._inner = inner

    def get_train_example_ids(self) -> list[str]:
        return self._inner.get_train_example_ids()

    def get_validation_example_ids(self) -> list[str]:
        return self._inner.get_validation_example_ids()

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_inner"), name)


def ids_in(sampler: AnySampler, example_set: str) -> list[str]:
    """Return the ids of the sampler's train or validation examples."""
    is_train = example_set == "train"
    return sampler.get_train_example_ids() if is_train else sampler.get_validation_example_ids()


def _inner_samplers(sampler: object, outer: tuple[object, ...]) -> dict[str, Any]:
    """Return the attributes that are samplers. Those in `outer` are skipped, to avoid cycles."""
    held = {name: getattr(sampler, name, None) for name in getattr(sampler, "__dict__", ())}
    seen = set(map(id, (sampler, *outer)))
    return {name: v for name, v in held.items() if isinstance(v, Sampler) and id(v) not in seen}


def _layers_of(sampler: object, outer: tuple[object, ...] = ()) -> Iterator[Any]:
    """Yield the sampler, and every sampler that it holds, however deep."""
    yield sampler
    for inner in _inner_samplers(sampler, outer).values():
        yield from _layers_of(inner, (*outer, sampler))


def local_evals_in(sampler: object) -> list[Any]:
    """Return each `LocalEvalSampler` that this one is or wraps. They work on asyncio only."""
    return [layer for layer in _layers_of(sampler) if is_local_eval(layer)]


def local_eval_cases(sampler: object, example_set: str, ids: Iterable[str]) -> list[Any]:
    """Return the `EvalCase`s with these ids. Only a `LocalEvalSampler`'s cases can be seen."""
    wanted = set(ids)
    eval_sets = (local_eval_set(local, example_set) for local in local_evals_in(sampler))
    return [case for each in eval_sets for case in each.eval_cases if case.eval_id in wanted]


def scores_by_lowest_metric(sampler: object) -> bool:
    """Whether ADK or `load_project` does the scoring: a metric at 0 decides, and 1 is the most."""
    scorers = [layer for layer in _layers_of(sampler) if not isinstance(layer, SamplerWrapper)]
    known = ("google.adk.", "adk_runctx.")
    return all(
        is_local_eval(each) and each.sample_and_score.__module__.startswith(known)
        for each in scorers
    ) and bool(scorers)


def is_metered(sampler: object) -> bool:
    return any(isinstance(layer, _MeteredSampler) for layer in _layers_of(sampler))


def replace_local_evals(
    sampler: AnySampler, replace: Callable[[AnySampler], AnySampler], outer: tuple[object, ...] = ()
) -> AnySampler:
    """Return `sampler` with each `LocalEvalSampler` in it replaced. The original is unchanged."""
    if is_local_eval(sampler):
        return replace(sampler)
    changed = {
        name: replace_local_evals(inner, replace, (*outer, sampler))
        for name, inner in _inner_samplers(sampler, outer).items()
        if any(map(is_local_eval, _layers_of(inner, (*outer, sampler))))
    }
    return deriving.overlay(sampler, changed) if changed else sampler


class _MeteredSampler(SamplerWrapper[SamplingResultT]):
    """Meters each candidate, and warns if the first batch under a root shows no model call."""

    _has_checked = False

    async def sample_and_score(
        self, candidate: LlmAgent, *args: Any, **kwargs: Any
    ) -> SamplingResultT:
        with sampler_call(Batch(bound_keys())) as batch:
            result = await self._inner.sample_and_score(metered_tree(candidate), *args, **kwargs)
        if batch.root_keys and not self._has_checked:
            self._has_checked = True
            # ADK's own sampler makes no call only if the agent raises first.
            if not (batch.saw_a_call or is_local_eval(self._inner)):
                logger.warning(
                    "a metered sampler's first batch made no call that the root budget could see: "
                    "run the candidate that it is given, in the caller's context variables"
                )
        return result


def metered_sampler(sampler: Sampler[SamplingResultT]) -> Sampler[SamplingResultT]:
    """Return a sampler whose model calls charge the bound root.

    It meters the candidate's agent tree and, around a `LocalEvalSampler`, the judges and
    simulated users. If the root refuses any call of a batch, the whole batch raises
    `RootBudgetExceeded`, even if `sampler` swallowed the refusal.
    """
    if not callable(getattr(sampler, "sample_and_score", None)):
        raise TypeError(f"expected a Sampler; got {type(sampler).__name__}")
    filter_refusal_logs()
    return _MeteredSampler(replace_local_evals(sampler, with_metered_evaluation))
