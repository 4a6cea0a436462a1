"""Keeps ADK from logging a refused call as an error, with a traceback at each of its layers.

A refusal is an ordinary event, which the budget's owner gets as an exception. A logging filter sees
only its own logger's records, so every ADK module that logs such a traceback is listed here.
"""

import logging

from ..._core.errors import RootBudgetExceeded, causes
from ..._runtime.batch import BatchAbandoned
from ..._runtime.log import errors_in

_ADK_MODULES = (
    "agents.base_agent",
    "apps.compaction",
    "evaluation.evaluation_generator",
    "evaluation.llm_as_judge",
    "evaluation.local_eval_service",
    "flows.llm_flows.tools._caller",
    "flows.llm_flows.tools._error_handler",
    "models._fallback_model",
    "plugins.plugin_manager",
    "runners",
    "tools.model_consult._model_consult_tool",
    "utils._callback_pipeline",
    "utils._error_reporting",
    "utils._runner_utils",
    "workflow._node_runner",
)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    if logging.getLogger(record.name).isEnabledFor(logging.DEBUG):
        return True
    errors = (cause for each in errors_in(record) for cause in causes(each))
    return not any(isinstance(each, RootBudgetExceeded | BatchAbandoned) for each in errors)


def filter_refusal_logs() -> None:
    """Filter refusals out of ADK's logs, except at debug level. Calling this twice is safe."""
    for module in _ADK_MODULES:
        logging.getLogger(f"google_adk.google.adk.{module}").addFilter(_is_worth_logging)
