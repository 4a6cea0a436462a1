"""A scripted model and sampler, for testing your own governance code without a provider."""

import inspect
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Literal, NamedTuple

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.genai import types
from pydantic import Field

__all__ = ["ScriptedModel", "ScriptedSampler", "reply"]


def reply(text: str = "", *, tokens: int | None = 10, **fields: Any) -> LlmResponse:
    """Build a response that reports `tokens` in all, or no usage for `None`.

    Other keywords are fields of `LlmResponse`, such as `partial` or `error_code`.
    """
    defaults: dict[str, Any] = {
        "content": types.Content(role="model", parts=[types.Part(text=text)])
    }
    if tokens is not None:
        defaults["usage_metadata"] = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=tokens - tokens // 2,
            candidates_token_count=tokens // 2,
            total_token_count=tokens,
        )
    return LlmResponse(**defaults | fields)


async def _await_if_needed(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class ScriptedModel(BaseLlm):
    """A simulated model that plays one step of `script` for each call.

    A step is a text, an `LlmResponse`, an exception to raise, a function of the request (plain
    or async) that gives a step or `None`, or a list of these, which is played as a stream.
    Past the end of the script, call n answers "Draft n" and reports 10 tokens.
    """

    model: str = "scripted"
    script: list[Any] = Field(default_factory=list)
    requests: list[LlmRequest] = Field(default_factory=list)
    """Every request so far. Copies of the model share this list."""

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        self.requests.append(llm_request)
        number = len(self.requests)
        steps = [self.script[number - 1] if number <= len(self.script) else f"Draft {number}"]
        while steps:
            step = steps.pop(0)
            if isinstance(step, BaseException):
                raise step
            if isinstance(step, list):
                steps[:0] = step
            elif callable(step):
                steps.insert(0, await _await_if_needed(step(llm_request)))
            elif step is not None:
                yield reply(step) if isinstance(step, str) else step


class _SamplerCall(NamedTuple):
    """One call of a `ScriptedSampler`."""

    candidate: LlmAgent
    example_set: str
    batch: tuple[str, ...]


def _draft_score(candidate: LlmAgent, example_id: str) -> float:
    """Score an instruction with "Draft n" as n / (n + 1), and any other as 0."""
    drafts = re.findall(r"Draft (\d+)", str(candidate.instruction))
    return 1 - 1 / (1 + int(drafts[0])) if drafts else 0.0


class ScriptedSampler(Sampler[UnstructuredSamplingResult]):
    """A simulated sampler. Its `calls` record each `candidate`, `example_set` and `batch`.

    Args:
        score: A plain or async function of a candidate and an example's id. By default each later
            draft of a `ScriptedModel` scores higher.
        train: The ids of the training examples.
        validation: The ids of the validation examples.
        on_call: A plain or async function that is given n as call n starts, to block, raise or
            cancel there.
    """

    def __init__(
        self,
        score: Callable[[LlmAgent, str], Any] = _draft_score,
        *,
        train: Sequence[str] = ("t1", "t2", "t3"),
        validation: Sequence[str] = ("v1", "v2"),
        on_call: Callable[[int], object] | None = None,
    ) -> None:
        self.calls: list[_SamplerCall] = []
        self._score = score
        self._examples = {"train": list(train), "validation": list(validation)}
        self._on_call = on_call

    def get_train_example_ids(self) -> list[str]:
        return list(self._examples["train"])

    def get_validation_example_ids(self) -> list[str]:
        return list(self._examples["validation"])

    async def sample_and_score(
        self,
        candidate: LlmAgent,
        example_set: Literal["train", "validation"] = "validation",
        batch: list[str] | None = None,
        capture_full_eval_data: bool = False,
    ) -> UnstructuredSamplingResult:
        ids = tuple(self._examples[example_set] if batch is None else batch)
        self.calls.append(_SamplerCall(candidate, example_set, ids))
        if self._on_call is not None:
            await _await_if_needed(self._on_call(len(self.calls)))
        scores = {each: await _await_if_needed(self._score(candidate, each)) for each in ids}
        data = {each: {"example": each} for each in ids} if capture_full_eval_data else None
        return UnstructuredSamplingResult(scores=scores, data=data)
