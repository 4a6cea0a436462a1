"""Small eval sets for ADK's real `LocalEvalSampler`."""

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

JUDGE = {"threshold": 0.5, "judge_model_options": {"judge_model": "gemini-judge", "num_samples": 1}}


def said(text):
    return {"role": "user", "parts": [{"text": text}]}


def local_sampler(size=2, case=None, **eval_config):
    case = case or {"conversation": [{"user_content": said("Hi"), "final_response": said("Good")}]}
    sets = InMemoryEvalSetsManager()
    for name in ("train", "validation"):
        sets.create_eval_set("app", name)
        for number in range(size):
            sets.add_eval_case("app", name, EvalCase(eval_id=f"{name}{number}", **case))
    config = LocalEvalSamplerConfig(
        app_name="app",
        train_eval_set="train",
        validation_eval_set="validation",
        eval_config={"criteria": {"final_response_match_v2": JUDGE}} | eval_config,
    )
    return LocalEvalSampler(config, sets)


def sampler_over(by_set, criteria, custom_metrics=None):
    """`by_set` has the cases of "train" and of "validation"."""
    sets = InMemoryEvalSetsManager()
    for name, cases in by_set.items():
        sets.create_eval_set("app", name)
        for case in cases:
            sets.add_eval_case("app", name, case)
    config = LocalEvalSamplerConfig(
        app_name="app",
        train_eval_set="train",
        validation_eval_set="validation",
        eval_config={"criteria": criteria, "custom_metrics": custom_metrics},
    )
    return LocalEvalSampler(config, sets)
