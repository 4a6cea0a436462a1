"""What a limit costs a job: extra calls if the job is stopped, and extra time if it is not.

The task is the judged one, with 64 validation cases of three turns each, on a simulated clock.
"""

import logging

from adk_runctx import GEPARootAgentPromptOptimizer, Job, RootBudget
from adk_runctx._adk.seams.evaluation import eval_sets_of

from . import judged_task as task
from . import simulated_clock
from .harness import figure

CONCURRENCIES = (4, 32, 64)
CASES, TURNS, CALLS_IN_A_RUN = 64, 3, 250
# Values of `max_metric_calls`: for the seed alone, and for validating four more candidates.
SEED, SEARCH = CASES, 5 * CASES
FAR_LIMITS = {"max_total_calls": 10**6, "max_total_tokens": 10**7}


def new_job(max_metric_calls, **arguments):
    task.World.reset(latency=1)
    sampler = task.sampler(CASES)
    for name in ("train", "validation"):
        for case in eval_sets_of(sampler).get_eval_set("router", name).eval_cases:
            case.conversation *= TURNS
    optimizer = GEPARootAgentPromptOptimizer(task.config(max_metric_calls))
    return Job(optimizer, task.seed(), sampler, reuse_verdicts=False, **arguments)


def calls_until_it_completes(calls_in_a_run, concurrency):
    """Resume a job under a fresh limit until it completes, and return all the calls made."""
    job = new_job(concurrency=concurrency, max_metric_calls=SEED)
    for _ in range(20):
        with RootBudget(max_model_calls=calls_in_a_run).bind():
            done, _ = simulated_clock.run(job.run())
        if done.receipt.run.run_status == "completed":
            return task.World.calls
    raise AssertionError("the job makes no progress")


def seconds(**arguments):
    return simulated_clock.run(new_job(**arguments).run())[1]


def measure():
    logging.disable(logging.WARNING)  # ADK logs the calls that a stop refuses.
    try:
        unstopped = calls_until_it_completes(None, 4)
        for concurrency in CONCURRENCIES:
            calls = calls_until_it_completes(CALLS_IN_A_RUN, concurrency)
            name = f"stopped every {CALLS_IN_A_RUN} calls / unstopped, {concurrency} at once"
            yield figure(name, "x", [calls / unstopped], at_most=1.15)
        for label, size, most in (("a search", SEARCH, 1.1), ("the seed alone", SEED, 1.02)):
            for concurrency in CONCURRENCIES:
                same = {"concurrency": concurrency, "max_metric_calls": size}
                ratio = seconds(**FAR_LIMITS, **same) / seconds(**same)
                name = f"far limit / none, {label}, {concurrency} at once"
                yield figure(name, "x", [ratio], at_most=most)
    finally:
        logging.disable(logging.NOTSET)
