"""An agent folder with a simulated model, whose behaviour a test writes into its prompts.

A case's input starts with its key, such as `q7`. The agent answers "yes" if its prompt names that
key or says ALL, and "no" if it does not, or says NOT and the key. With LOOK it first calls a tool.
"""

import json
from pathlib import Path

AGENT = '''
import os
import re

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.genai import types

from adk_runctx.testing import reply

from .tools import look_up

RUNS = {}


class Simulated(BaseLlm):
    model: str = "simulated"

    async def generate_content_async(self, llm_request, stream=False):
        prompt, contents = llm_request.config.system_instruction, llm_request.contents
        if not prompt:
            yield reply(rewrite(contents[-1].parts[0].text))
            return
        words, key = prompt.split(), contents[0].parts[0].text.split()[0].lower().strip("!?")
        if "LOOK" in words and not contents[-1].parts[0].function_response:
            answer = reply("")
            arguments = {"key": key.upper() if "SHOUT" in words else key}
            answer.content.parts = [types.Part.from_function_call(name="look_up", args=arguments)]
            os.environ["DESK_PROMPT"] = prompt
            yield answer
            return
        runs = RUNS[prompt, key] = RUNS.get((prompt, key), 0) + 1
        fails = f"NOT{key}" in words or (f"ONCE{key}" in words and runs == 1)
        if "LOOK" in words:
            fails |= "error" in contents[-1].parts[0].function_response.response
        if f"CRASH{key}" in words:
            raise RuntimeError("down")
        yield reply("yes" if (key in words or "ALL" in words) and not fails else "no")


def rewrite(request):
    """Memorize the keys that the request shows, or else give the prompt that the test has set."""
    keys = sorted(set(re.findall(r"\\bq\\d+", request.lower())))
    return os.environ.get("DESK_REWRITE") or " ".join(["Say.", *keys])


root_agent = LlmAgent(name="desk", model=Simulated(), instruction="Say.", tools=[look_up])
'''
TOOLS = '''
import os


def look_up(key: str) -> dict:
    """Looks a key up."""
    if key.isupper():
        raise KeyError(key)
    if int(key[1:]) % 10 < 6 and "OUTAGE" in os.environ["DESK_PROMPT"]:
        if "RAISES" in os.environ["DESK_PROMPT"]:
            raise RuntimeError("down")
        return {"error": "down"}
    return {"found": key}
'''


def write_desk(folder="desk", cases=30):
    Path(folder).mkdir()
    Path(folder, "agent.py").write_text(AGENT)
    Path(folder, "tools.py").write_text(TOOLS)
    write_cases(keys(cases))


def keys(count, start=0, prefix=""):
    return [f"{prefix}q{number}" for number in range(start, start + count)]


def write_cases(inputs):
    Path("cases.csv").write_text("input,expected\n" + "".join(f"{each},yes\n" for each in inputs))


def receipt_in(folder="out"):
    return json.loads(Path(folder, "receipt.json").read_bytes())
