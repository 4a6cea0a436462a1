"""The commands whose folders `tests/samples` holds. `write_samples` runs them.

They lean on defaults: the cases have near-copies, the model has settings that a borrowed copy may
drop, a config names no judge, and the rewriter drops a prohibition and copies an account number.
"""

import json
import random
import re

from support.provider import Answer

SEED = "Name the team for this ticket. Never give legal advice."
TEAMS = ["billing", "shipping", "accounts", "repairs"]
TOPICS = ["invoice", "courier", "password", "keyboard", "receipt", "package", "profile", "charger"]
AGENT = f"""
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm

model = LiteLlm("openai/desk", max_tokens=32_000, extra_body={{"enable_thinking": False}})
root_agent = LlmAgent(name="desk", model=model, instruction={SEED!r})
"""
SAMPLER_CONFIG = {
    "app_name": "desk",
    "train_eval_set": "few.csv",
    "eval_config": {"criteria": {"final_response_match_v2": 0.5}},
}

_SEARCH = ["optimize", "desk", "--cases", "cases.csv", "--rounds", "3", "--concurrency", "1"]
_COMPARE = ["compare", "desk", "--cases", "few.csv", "--prompts", "edited.txt"]
_CONFIG = ["optimize", "desk", "--sampler-config-file-path", "sampler.json", "--rounds", "2"]
COMMANDS = {
    "cases": _SEARCH,
    "compare": [*_COMPARE, "--metric", "exact_match", "--repeats", "2"],
    "config": [*_CONFIG, "--concurrency", "1"],
}
"""Each takes `--output-dir`, in a current folder that `write_project` has filled."""


def write_project(folder):
    (folder / "desk").mkdir()
    (folder / "desk" / "agent.py").write_text(AGENT)
    forms = ["My {} is late.", "MY {} IS LATE", "Help with a {}, account 4417123456.", "A new {}?"]
    forms += ["Where is the {}?", "where is the {}"]
    rows = [
        f'"{form.format(topic)}",{TEAMS[number % 4]}'
        for form in forms
        for number, topic in enumerate(TOPICS)
    ]
    (folder / "cases.csv").write_text("\n".join(["input,expected", *rows]) + "\n")
    (folder / "few.csv").write_text("\n".join(["input,expected", *rows[12:20]]) + "\n")
    (folder / "sampler.json").write_text(json.dumps(SAMPLER_CONFIG))
    (folder / "edited.txt").write_text(f"{SEED} Send keyboard to repairs. Send receipt to billing.")


def _texts_in(value):
    if isinstance(value, str):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for item in items for text in _texts_in(item)]


def answer(exchange):
    """One simulated model as agent, judge and rewriter. Its luck depends on the request alone."""
    text = "\n".join(_texts_in(exchange.body))
    rules = dict(re.findall(r"Send (\w+) to (\w+)\.", text))
    if judged := re.findall(r'"(?:Agent|Reference) response": (.*),', text):
        verdict = "valid" if judged[-2] == judged[-1] else "invalid"
        return Answer(json.dumps({"is_the_agent_response_valid": verdict}))
    topics = [topic for topic in TOPICS if topic in text.lower()]
    if "```" in text:
        rules |= {topic: TEAMS[TOPICS.index(topic) % 4] for topic in topics}
        sentences = " ".join(f"Send {topic} to {team}." for topic, team in rules.items())
        return Answer(f"```\nName the team, as for account 4417123456. {sentences}\n```")
    ticket = exchange.body["messages"][-1]["content"]
    topic = next(topic for topic in TOPICS if topic in ticket.lower())
    luck = random.Random(f"{sorted(rules)}{ticket}")
    return Answer(rules[topic] if topic in rules and luck.random() > 0.1 else luck.choice(TEAMS))
