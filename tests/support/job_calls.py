"""Model calls as a job makes them, without the rest of a job."""

from contextlib import contextmanager, suppress

from adk_runctx import OptimizationBudgets, RootBudget, metered_model
from adk_runctx._calls.retries import RetryPolicy
from adk_runctx._runtime.batch import Batch
from adk_runctx._runtime.inherited import inheriting
from adk_runctx._runtime.run import Run
from adk_runctx._runtime.sampler_calls import sampler_call
from support.optimizers import request


@contextmanager
def as_in_a_job(retries=8, *, hard_limit=None, output_cap=None):
    """Give the block's calls a job's retry policy and root budget. Yields both."""
    run = Run(OptimizationBudgets(), None, None, ())
    run.attach()
    policy = RetryPolicy(retries, run, lambda wait: None, output_cap=output_cap)
    root = RootBudget(max_total_tokens=hard_limit, hard=hard_limit is not None)
    with root.bind(), inheriting(retry_policy=policy, run=run):
        yield policy, root


class RecordingBatch(Batch):
    """Keeps the last call's outcome, and the start and end of each internal wait."""

    def __init__(self):
        super().__init__(frozenset())
        self.outcome, self.waits = None, []

    def record_call(self, stage, model, outcome):
        self.outcome = outcome

    def wait_began(self):
        self.waits.append("began")

    def wait_ended(self):
        self.waits.append("ended")


async def call(llm, *, stream=False, **config):
    """Make one call as a sampler that swallows errors would. Return its `RecordingBatch`."""
    sent = request(model=llm.model, config=config)
    with sampler_call(RecordingBatch()) as batch, suppress(Exception):
        async for _ in metered_model(llm, stage="agent").generate_content_async(sent, stream):
            pass
    return batch
