"""Improves the ticket router's prompt in a job, with ADK's own judge. The models are simulated."""

import asyncio
import warnings
from pathlib import Path

from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)

from adk_runctx import GEPARootAgentPromptOptimizer, Job, JobResult, load_project

FOLDER = Path(__file__).parent / "ticket_router"


async def main() -> None:
    project = await load_project(FOLDER, FOLDER / "judged_config.json")
    config = GEPARootAgentPromptOptimizerConfig(optimizer_model="simulated", max_metric_calls=200)
    optimizer = GEPARootAgentPromptOptimizer(config)
    job = Job(optimizer, project.agent, project.sampler, max_total_tokens=500_000, progress=True)

    estimate = await job.estimate()
    print(f"Expected, if it runs to the end and reuses no verdict: {estimate.whole.calls} calls")
    show(await job.run())


def show(done: JobResult) -> None:
    receipt, saved = done.receipt, done.receipt.judge_calls_saved
    print(f"\nScore: {receipt.baseline_score:.2f} -> {receipt.best_score:.2f}, as {receipt.why}")
    if gain := receipt.gain:
        print(f"Verdict: {gain.verdict}, by {gain.low:+.2f} to {gain.high:+.2f}")
    print(f"\n{done.best_agent.instruction}\n")
    for stage in receipt.root.stages:
        print(f"{stage.stage:<11} {stage.started_calls:>4} calls {stage.charged_tokens:>7} tokens")
    print(
        f"\nJudge calls saved: {saved.by_stopping_early} by stopping votes early, "
        f"{saved.by_reuse} by reusing verdicts"
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    asyncio.run(main())
