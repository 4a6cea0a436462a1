"""Running real agents, and samplers that do."""

from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps import App
from google.adk.models.base_llm import BaseLlm
from google.adk.runners import InMemoryRunner
from google.genai import types

from adk_runctx import RootBudget, RootBudgetPlugin, metered_sampler
from adk_runctx.testing import ScriptedSampler, reply
from support.optimizers import ask


def calling(tool, tokens=10, **arguments):
    part = types.Part.from_function_call(name=tool, args=arguments)
    return reply(content=types.Content(role="model", parts=[part]), tokens=tokens)


async def chat(agent, *plugins, stream=False, **app):
    """Send one message through ADK's Runner, and return the texts that come back."""
    runner = InMemoryRunner(app=App(name="app", root_agent=agent, plugins=list(plugins), **app))
    await runner.session_service.create_session(app_name="app", user_id="u", session_id="s")
    events = runner.run_async(
        user_id="u",
        session_id="s",
        new_message=types.Content(role="user", parts=[types.Part(text="Hello")]),
        run_config=RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE),
    )
    return [part.text async for e in events if e.content for part in e.content.parts if part.text]


async def by_stage(root):
    """Return each stage's (calls, tokens), after checking that no call is still open."""
    usage = await root.usage()
    assert usage.started_calls == usage.settled_calls
    return {stage.stage: (stage.started_calls, stage.charged_tokens) for stage in usage.stages}


class SwallowingSampler(ScriptedSampler):
    """Calls the candidate's model for each example, and scores any error as 0, as ADK's does."""

    async def sample_and_score(self, candidate, *args, **kwargs):
        result = await super().sample_and_score(candidate, *args, **kwargs)
        for example in result.scores:
            try:
                await ask(candidate.canonical_model)
            except Exception:
                result.scores[example] = 0.0
        return result


class RunnerSampler(ScriptedSampler):
    """Chats once with the candidate."""

    async def sample_and_score(self, candidate, *args, **kwargs):
        self.texts = await chat(candidate)
        return await super().sample_and_score(candidate, *args, **kwargs)


class Wrapper(BaseLlm):
    model: str = "wrapper"
    inner: BaseLlm

    async def generate_content_async(self, llm_request, stream=False):
        async for response in self.inner.generate_content_async(llm_request.model_copy(), stream):
            yield response


async def sampled(agent):
    """Chat once under `metered_sampler`. Return the texts, and the usage by stage."""
    root, sampler = RootBudget(), RunnerSampler(lambda *_: 0)
    with root.bind():
        await metered_sampler(sampler).sample_and_score(agent)
    return sampler.texts, await by_stage(root)


async def plugged(agent, *plugins):
    """Chat once under `RootBudgetPlugin`. Return the texts, and the usage by stage."""
    root = RootBudget()
    with root.bind():
        return await chat(agent, RootBudgetPlugin(), *plugins), await by_stage(root)
