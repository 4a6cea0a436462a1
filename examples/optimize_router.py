"""Improves the ticket router's prompt with GEPA, under a run budget and a root budget."""

import argparse
import asyncio
import sys
import warnings

from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.optimization.data_types import AgentWithScores
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)
from ticket_router.agent import root_agent
from ticket_router.sampler import TicketSampler

from adk_runctx import (
    GEPARootAgentPromptOptimizer,
    OptimizationBudgetExceeded,
    OptimizationBudgets,
    OptimizationRunContext,
    OptimizationRunSnapshot,
    OptimizationStopped,
    RootBudget,
    RootUsage,
    metered_sampler,
)


async def main(model: BaseLlm, max_model_calls: int) -> int:
    agent = root_agent.clone(update={"model": model})
    config = GEPARootAgentPromptOptimizerConfig(max_metric_calls=200)
    optimizer = GEPARootAgentPromptOptimizer(config, model=model)
    run = OptimizationRunContext(OptimizationBudgets(max_model_calls=max_model_calls))
    root = RootBudget(max_total_tokens=200_000)

    stop = None
    try:
        with root.bind():
            sampler = metered_sampler(TicketSampler())
            result = await optimizer.optimize(agent, sampler, run_context=run)
    except OptimizationStopped as error:
        stop, result = error, error.partial_result

    print(f"Model: {model.model}" + (" (rules, not an LLM)" if model.model == "simulated" else ""))
    show_prompt("Before", result.optimized_agents[0])
    show_prompt("After", max(result.optimized_agents, key=lambda each: each.overall_score or 0))
    show_spend(run.snapshot(), await root.usage())
    print(f"\nEnded as {run.snapshot().run_status}: {stop or 'GEPA used up its evaluations'}")
    if stop is not None and stop.__cause__ is not None:
        print(f"Cause: {stop.__cause__!r}", file=sys.stderr)
    return 0 if stop is None or isinstance(stop, OptimizationBudgetExceeded) else 1


def show_prompt(title: str, candidate: AgentWithScores) -> None:
    score = candidate.overall_score
    print(f"\n{title}: " + ("not scored" if score is None else f"score {score:.2f}"))
    for line in str(candidate.optimized_agent.instruction).splitlines():
        print("  " + (line if line.isprintable() else repr(line)))


def show_spend(snapshot: OptimizationRunSnapshot, usage: RootUsage) -> None:
    row = "  {!s:<5} {!s:<11} {!s:<15} {!s:>7} {!s:>7} {!s:>7}".format
    print("\nThe run's ledger: the optimizer's own calls")
    print(row("call", "stage", "status", "prompt", "output", "total"))
    for e in snapshot.events:
        print(row(e.sequence, e.stage, e.status, e.prompt_tokens, e.output_tokens, e.total_tokens))
    print("\nThe root budget: every call")
    for stage in usage.stages:
        print(
            f"  {stage.stage:<11} {stage.started_calls:>4} calls {stage.charged_tokens:>7} tokens"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="simulated", help="any model name that ADK knows")
    parser.add_argument("--max-model-calls", type=int, default=3, help="the optimizer's own calls")
    arguments = parser.parse_args()
    if arguments.max_model_calls < 0:
        parser.error("--max-model-calls must be 0 or more")
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    try:
        llm = LLMRegistry.new_llm(arguments.model)
    except ValueError as error:
        parser.error(str(error))
    sys.exit(asyncio.run(main(llm, arguments.max_model_calls)))
