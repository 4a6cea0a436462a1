"""A simulated agent and rewriter for the command. `world` holds one trial's truth and its luck."""

import random
import re
from types import SimpleNamespace

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.genai import types

from adk_runctx.testing import reply

SEED = "Say yes."
world = SimpleNamespace()


def start_trial(name, cases, ease=lambda chance: chance.uniform(0.3, 0.7), rewrite=None):
    """Each case gets its own chance of passing. With no `rewrite`, the rewriter memorizes."""
    world.chance = chance = random.Random(name)
    world.ease = {f"q{chance.randrange(10**3)}x{number}": ease(chance) for number in range(cases)}
    world.rewrite, world.broken, world.proposals = rewrite, set(), 0


def look_up(key: str) -> dict:
    """Looks a key up."""
    if key not in world.ease:
        raise KeyError(key)
    is_down = "OUTAGE" in world.prompt and world.chance.random() < 0.6
    if is_down and "RAISES" in world.prompt:
        raise ConnectionError("down")
    return {"error": "down"} if is_down else {"found": key}


class Simulated(BaseLlm):
    """Words in its prompt say how it behaves. It runs one case at a time."""

    model: str = "simulated"

    async def generate_content_async(self, llm_request, stream=False):
        world.prompt = prompt = llm_request.config.system_instruction
        asked, last = (llm_request.contents[each].parts[0] for each in (0, -1))
        keys = re.findall(r"q\d+x\d+", asked.text.lower())
        if not prompt:
            world.proposals += 1
            learned = world.rewrite or " ".join(sorted(set(keys)))
            yield reply(f"{SEED} {learned} Draft {world.proposals}.")
        elif "LOOK" in prompt and not last.function_response:
            is_wrong = "SLOPPY" in prompt and random.Random(keys[0]).random() < 0.6
            call = types.Part.from_function_call(name="look_up", args={"key": keys[0][is_wrong:]})
            answer = reply("")
            answer.content.parts = [call]
            yield answer
        else:
            change = 0.3 * ("GAIN" in prompt) - 0.1 * ("LOSS" in prompt)
            ease = 1 if keys[0] in prompt.split() else world.ease[keys[0]] + change
            has_failed = last.function_response and "error" in last.function_response.response
            is_broken = has_failed or ("BREAKS" in prompt and keys[0] in world.broken)
            yield reply("yes" if not is_broken and world.chance.random() < ease else "no")


root_agent = LlmAgent(name="desk", model=Simulated(), instruction=SEED, tools=[look_up])
