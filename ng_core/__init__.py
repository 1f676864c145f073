"""Rollmesh's Python API. The names in `__all__` are public; everything else may change."""

from ng_core.config.schema import ModelRef, Operational
from ng_core.environment import Environment, EnvironmentConfig, ToolError, Verdict, tool
from ng_core.interop.nexrl import BaseNexAURolloutWorker, EvaluationRunResult, EvaluationTarget, Evaluator
from ng_core.pictures import Picture
from ng_core.protocol.responses import OutputItem, Response

__all__ = ["Environment", "EnvironmentConfig", "ModelRef", "OutputItem", "Response", "ToolError", "Verdict", "tool"]
__all__ += ["BaseNexAURolloutWorker", "EvaluationRunResult", "EvaluationTarget", "Evaluator", "Operational"]
__all__ += ["Picture"]
