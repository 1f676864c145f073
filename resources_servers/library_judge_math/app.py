"""Scores a maths answer 1 if it equals the expected one, else 0."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, field_validator

from ng_core import Environment, EnvironmentConfig, Response, Verdict
from ng_core.config.schema import Count, ModelRef, Operational, Positive
from ng_core.jsontext import Json
from resources_servers.library_judge_math.comparison import is_correct
from resources_servers.library_judge_math.extraction import final_answer, gold_answer
from resources_servers.library_judge_math.pool import WorkerPool, unreadable_gold

logger = logging.getLogger(__name__)


class MathConfig(EnvironmentConfig):
    num_processes: Annotated[Count, Operational] = Field(
        min(4, os.cpu_count() or 1), description="The most grading processes that run at once."
    )
    grading_timeout: Annotated[Positive, Operational] = Field(5, description="Seconds of CPU time for one answer.")
    judge_model_server: ModelRef | None = None
    judge_responses_create_params: Json | None = None
    should_use_judge: bool | None = None

    def extras(self) -> dict[str, str]:
        return {"math": "math_verify"}

    @field_validator("should_use_judge")
    @classmethod
    def _refuse_judge(cls, wanted: bool | None) -> bool | None:
        if wanted:
            raise ValueError("a judge model is not supported yet; set it to false to grade with math-verify alone")
        return wanted


class Task(BaseModel):
    expected_answer: str = Field(validation_alias=AliasChoices("expected_answer", "answer", "ground_truth"))
    question: Any = None

    @field_validator("expected_answer", mode="before")
    @classmethod
    def _number_as_text(cls, gold: Any) -> Any:
        if isinstance(gold, float):
            # Digits after the fifteenth are binary noise, and in LaTeX 1e-07 is e minus 7.
            return f"{Decimal(gold if gold.is_integer() else f'{gold:.15g}'):f}"
        return str(gold) if isinstance(gold, int) else gold


class LibraryJudgeMath(Environment[Task]):
    stateless = True

    config: MathConfig
    shared: WorkerPool

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: MathConfig) -> AsyncIterator[WorkerPool]:
        if config.judge_model_server and config.should_use_judge is not False:
            logger.warning("judge_model_server is set, but no judge is consulted: math-verify alone grades answers")
        async with aclosing(WorkerPool(config.num_processes, config.grading_timeout)) as pool:
            yield pool

    async def verify(self, response: Response) -> Verdict:
        gold = gold_answer(self.task.expected_answer)
        if gold is None:
            raise unreadable_gold(self.task.expected_answer, "is empty or too long")
        answer = final_answer(response.final_text)
        reward = float(await is_correct(gold, answer, self.shared))
        return Verdict(reward=reward, extracted_answer=answer, library_reward=reward, judge_evaluations=None)
