"""The size of a reflection's request with feedback, against stock ADK's, for three one-line cases.

The models are simulated. Tokens are counted with the cl100k tokenizer that LiteLLM ships.
"""

import asyncio
import logging
import os
from contextlib import redirect_stdout
from unittest import mock

from adk_runctx import RewriteRules

from . import judged_task as task
from .harness import figure

ONE_ROUND = 4  # metric calls: more than the seed's validation takes


def first_request(search):
    task.World.reset(latency=0)
    spy = mock.patch.object(task, "as_the_optimizer", wraps=task.as_the_optimizer)
    with spy as optimizer, redirect_stdout(None):  # GEPA prints its log on stock ADK.
        asyncio.run(search)
    return optimizer.call_args_list[0].args[0]


def measure():
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or the import would fetch a price list.
    from litellm import token_counter

    logging.getLogger("adk_runctx").setLevel(logging.ERROR)
    stock = task.adk.GEPARootAgentPromptOptimizer(task.config(ONE_ROUND))
    job = task.job(size=3, max_metric_calls=ONE_ROUND, rewrite=RewriteRules())
    theirs = token_counter(text=first_request(stock.optimize(task.seed(), task.sampler(3))))
    ours = token_counter(text=first_request(job.run()))
    yield figure("a reflection's request on stock ADK", "tokens", [theirs])
    yield figure("the same with feedback", "tokens", [ours])
    yield figure("with feedback / stock", "x", [ours / theirs], at_most=0.4)
