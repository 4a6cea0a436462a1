"""Runs a governed optimization against an OpenAI-compatible endpoint, and audits the ledger.

The requests pass through a relay on loopback, which reads the usage in each reply for itself.
The key, if the endpoint needs one, comes from OPENAI_API_KEY. This spends real tokens.
"""

import argparse
import asyncio
import os
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from google.adk.models.lite_llm import LiteLlm
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)

import adk_runctx
from examples.ticket_router.agent import root_agent
from examples.ticket_router.sampler import TicketSampler


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type")}
        try:
            reply = httpx.post(
                self.server.endpoint + self.path, content=body, headers=headers, timeout=300
            )
        except httpx.HTTPError as error:
            reply = httpx.Response(502, json={"error": {"message": repr(error)}})
        if reply.is_success:
            # Only the agent's requests have a system message.
            stage = "agent" if b'"role":"system"' in body.replace(b" ", b"") else "reflection"
            self.server.totals[stage].append((reply.json().get("usage") or {}).get("total_tokens"))
        self.send_response(reply.status_code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply.content)

    def log_message(self, *_):
        pass


async def audit(relay, name, max_output_tokens):
    llm = LiteLlm(
        f"openai/{name}",
        api_base=f"http://127.0.0.1:{relay.server_port}",
        api_key=os.environ.get("OPENAI_API_KEY", "none"),
        max_completion_tokens=max_output_tokens,
    )
    config = GEPARootAgentPromptOptimizerConfig(model_configuration={})
    run = adk_runctx.OptimizationRunContext(adk_runctx.OptimizationBudgets(max_model_calls=3))
    root = adk_runctx.RootBudget(max_model_calls=60)
    try:
        with root.bind():
            await adk_runctx.GEPARootAgentPromptOptimizer(config, model=llm).optimize(
                root_agent.clone(update={"model": llm}),
                adk_runctx.metered_sampler(TicketSampler()),
                run_context=run,
            )
    except adk_runctx.OptimizationStopped as stop:
        print(f"stopped: {stop}")

    ledger = [event.total_tokens for event in run.snapshot().events]
    counted = {s.stage: (s.started_calls, s.charged_tokens) for s in (await root.usage()).stages}
    seen = {stage: (len(each), sum(filter(None, each))) for stage, each in relay.totals.items()}
    print(f"ledger totals: {ledger}\nreply totals:  {relay.totals['reflection']}")
    print(f"root calls and tokens:  {counted}\nreply calls and tokens: {seen}")
    return bool(ledger) and ledger == relay.totals["reflection"] and counted == seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoint", help="the base URL, such as http://127.0.0.1:8080/v1")
    parser.add_argument("model", help="the model's name at that endpoint")
    parser.add_argument("--max-output-tokens", type=int, default=1024, help="for each call")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.endpoint = arguments.endpoint.rstrip("/")
        relay.totals = {"agent": [], "reflection": []}
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        agrees = asyncio.run(audit(relay, arguments.model, arguments.max_output_tokens))
        relay.shutdown()
    print("the counts agree" if agrees else "THE COUNTS DIFFER, or no reflection was reached")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
