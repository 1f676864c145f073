from typing import Any

from ng_core import EvaluationRunResult, EvaluationTarget, Evaluator


class MyEvaluator(Evaluator):
    def evaluate(self, data: dict[str, Any], evaluation_target: EvaluationTarget) -> EvaluationRunResult:
        right = evaluation_target.final_answer.strip() == str(data["answer"])
        return EvaluationRunResult(reward=float(right), ground_truth=data["answer"])


class CustomEvaluator(MyEvaluator):
    """Also reports how often the tool is used."""

    def evaluate(self, data: dict[str, Any], evaluation_target: EvaluationTarget) -> EvaluationRunResult:
        result = super().evaluate(data, evaluation_target)
        result.metrics["tool_calls"] = sum(
            item.get("type") == "function_call" for item in evaluation_target.observation
        )
        return result
