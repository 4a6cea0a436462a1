"""Reads ADK's source for the places that build or call a model. A new one fails this test.

When it does, find out whether the place can run in an evaluation or an invocation. If so, count
its calls or warn about them, and add a test. Then list it here, and in docs/budgets.md.
"""

import ast
import re
from pathlib import Path

import google.adk

ADK = Path(google.adk.__file__).parent

METHODS = (
    r"generate_content\w*|generate_(images|videos)|embed_contents?(_async)?|new_llm"
    r"|(llm_registry|LLMRegistry(\(\))?)\.resolve|(caches|interactions|completions)\.create"
    r"|(llm|live)\.connect|evals\.\w+|acompletion"
)
MODEL_CALL = re.compile(rf"(^|\.)({METHODS})$")
# A class of these kinds can reach a model over its own connection, with none of the calls above.
BASES = {"BaseAgent", "BaseClassifier", "BaseArgMatcher", "UserSimulator"}
ANY_MENTION = re.compile("|".join([METHODS, *BASES]))

PLACES = {
    "the clients themselves, inside a counted call": """
        integrations/oci/ integrations/openai/ labs/openai/ models/anthropic_llm models/apigee_llm
        models/_fallback_model models/gemma_llm models/google_llm models/interactions_utils
        models/lite_llm models/registry""",
    "counted by a governed run": "optimization/",
    "counted as the agent's": "agents/llm_agent flows/llm_flows/core/_model_call",
    "counted as a judge or a simulated user": """
        evaluation/_retry_options_utils evaluation/hallucinations_v1 evaluation/llm_as_judge.py
        evaluation/simulation/llm_backed_user_simulator.py
        evaluation/simulation/per_turn_user_simulator_quality_v1""",
    "counted wherever it is held": """
        labs/classifiers/_llm_classifier tools/environment_simulation/ tools/model_consult/_advisor
        tools/tool_args_matcher/_semantic_arg_matcher""",
    "warned about": """
        a2a/agent/_remote_a2a_agent agents/_managed_agent agents/langgraph_agent
        agents/remote_a2a_agent apps/llm_event_summarizer
        evaluation/simulation/_llm_audio_user_simulator evaluation/vertex_ai_eval_facade
        integrations/mongodb/_memory_service integrations/mongodb/_search_tool labs/antigravity/
        labs/classifiers/_gemini_decisions_classifier live/ models/gemini_context_cache_manager
        tools/spanner/search_tool tools/spanner/utils integrations/typesafe/""",
    "calls no model": """
        agents/loop_agent agents/parallel_agent agents/sequential_agent
        evaluation/simulation/static_user_simulator tools/tool_args_matcher/_tool_args_matcher""",
    "not part of an evaluation or an invocation": """
        cli/ evaluation/_vertex_ai_scenario_generation_facade""",
}
KNOWN = tuple(prefix for prefixes in PLACES.values() for prefix in prefixes.split())


def reaches_a_model(source):
    if not ANY_MENTION.search("".join(source.split())):  # Parsing all of ADK takes seconds.
        return False
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and MODEL_CALL.search(ast.unparse(node.func)):
            return True
        if isinstance(node, ast.ClassDef) and BASES & set(map(ast.unparse, node.bases)):
            return True
    return False


def test_the_search_finds_each_kind_of_place():
    assert reaches_a_model("self._llm.generate_content_async(request)")
    assert reaches_a_model("LLMRegistry().resolve(name)(model=name)")
    assert reaches_a_model("class Hosted(BaseAgent): ...")
    assert reaches_a_model("(client.caches\n    .create())")
    assert not reaches_a_model("path.resolve()  # generate_content(")


def test_each_place_in_adk_is_counted_or_warned_about():
    files = {path.relative_to(ADK).as_posix(): path for path in ADK.rglob("*.py")}
    found = {name for name, path in files.items() if reaches_a_model(path.read_text("utf-8"))}
    assert "flows/llm_flows/core/_model_call.py" in found
    assert sorted(name for name in found if not name.startswith(KNOWN)) == []
