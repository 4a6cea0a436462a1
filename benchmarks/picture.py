"""Writes the page in the README's picture: `python -m benchmarks.picture build/report.html`.

It is a tested search on the judged task, with a simulated agent that slips on one ticket in seven.
"""

import subprocess
import sys
from tempfile import TemporaryDirectory

from adk_runctx import GEPARootAgentPromptOptimizer, Job

from . import judged_task as task
from .jobs import spend

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        optimizer = GEPARootAgentPromptOptimizer(task.config(400))
        seed = task.seed(knowing=task.QUEUES[:4])
        test = task.sampler(60, scored_on="test")
        job = Job(
            optimizer, seed, task.sampler(), test=test, folder=folder, max_total_tokens=2_000_000
        )
        spend(job.run(), latency=0, free_text=True, slips=1 / 7)
        command = ["-m", "adk_runctx", "report", folder, "--answers", "--html", sys.argv[1]]
        subprocess.run([sys.executable, *command], check=True)
