"""Several solvers answer at once. The same model then picks one of their answers, and earns that answer's reward."""

from typing import ClassVar

from pydantic import Field

from agent_servers.clients.model import ModelClient
from agent_servers.result import Part, Result
from agent_servers.server import RunMode
from agent_servers.tool_agent import ToolAgent, ToolAgentConfig
from agent_servers.tool_loop import LoopLimits, play
from agent_servers.transcript import Transcript
from ng_core.background import together
from ng_core.config.schema import Count, ResourcesRef
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.failure import with_progress
from ng_core.protocol.responses import Response, as_items, last_tagged_answer
from ng_core.protocol.rollout import Rollout

_MAX_ANSWER_CHARS = 1000
_JUDGE_PROMPT = (
    "These answers have been proposed:\n{answers}\n"
    "Do not give an answer of your own. Check them, and end with the number of the best between <answer> and </answer>."
)


class SolverJudgeConfig(ToolAgentConfig):
    """Several solvers answer at once.

    The same model then picks one of their answers, and earns that answer's reward.
    """

    aliases: ClassVar[dict[str, str]] = ToolAgentConfig.aliases | {"n_solutions": "num_solvers"}

    resources_server: ResourcesRef = Field(
        description="The environment that gives each solver its tools and its reward."
    )
    num_solvers: Count = Field(
        default=2, le=64, description="Runs of the tool loop on each task, each with its own session and reward."
    )
    judge_prompt: str = Field(
        default=_JUDGE_PROMPT,
        pattern=r"\{answers\}",
        description="What the judge is asked after the problem. It must have `{answers}` for the numbered list, and "
        "should ask for the best one's number in `<answer>` tags.",
    )


class SolverJudge(ToolAgent):
    config: SolverJudgeConfig

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        await self.refuse_conversations()
        async with model.traced():
            solvers = await self._solve(row, rollout, model, mode)
            judge = Transcript(self._judge_request(await self.request_for(row), solvers))
            try:
                termination = await play(judge, model, None, LoopLimits(1, self.context.max_nesting))
            except MeshError as error:
                if error.type != ErrorType.CONTEXT_LENGTH_EXCEEDED:
                    raise
                termination = "context_length"  # The solvers' answers have filled it.
        response = judge.response() if judge.started else solvers[0].fields["response"]
        picked = _number(response, len(solvers)) if judge.started else None
        reward = solvers[picked - 1].fields["reward"] if picked else 0.0
        metrics = {
            "solver_acc": sum(s.fields["reward"] >= 1 for s in solvers) / len(solvers),
            "judge_acc": float(reward >= 1),
        }
        fields = {
            "response": response,
            "termination": termination,
            "reward": reward,
            "picked": picked,
            "metrics": metrics,
        }
        parts = [Part("solver", solver.fields, solver.parts[0].claims) for solver in solvers]
        parts.append(Part("judge", fields, judge.response_ids))
        return Result(fields | {"solvers": [solver.fields for solver in solvers]}, parts)

    async def _solve(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> list[Result]:
        # Each has an id of its own, and so its own sessions.
        own = [Rollout(f"{rollout.id}.{number}", rollout.seed) for number in range(self.config.num_solvers)]
        try:
            return await together(ToolAgent.roll_out(self, row, each, model, mode) for each in own)
        except MeshError as error:
            raise with_progress(error, verify_only=False) from error.__cause__

    def _judge_request(self, params: Json, solvers: list[Result]) -> Json:
        answers = "\n".join(f"{number}. {_answer(solver.fields)}" for number, solver in enumerate(solvers, 1))
        question = {"role": "user", "content": self.config.judge_prompt.replace("{answers}", answers)}
        *earlier, last = as_items(params["input"]) or [{}]
        # Some templates refuse two user messages in a row.
        if last.get("role") == "user" and isinstance(last["content"], str):
            items = [*earlier, question | {"content": f"{last['content']}\n\n{question['content']}"}]
        else:
            items = [*earlier, *filter(None, [last]), question]
        for_solvers = ("tools", "tool_choice", "parallel_tool_calls", "text")
        return {name: value for name, value in params.items() if name not in for_solvers} | {"input": items}


def _answer(solver: Json) -> str:
    """What the verifier took for the answer, on one line, so that it can't pose as a further entry."""
    text = Response.model_validate(solver["response"]).final_text
    answer = solver.get("extracted_answer", last_tagged_answer(text) or text)
    return " ".join(str("" if answer is None else answer).split())[-_MAX_ANSWER_CHARS:] or "(no answer)"


def _number(response: Json, count: int) -> int | None:
    numbers = {str(number): number for number in range(1, count + 1)}
    return numbers.get(last_tagged_answer(Response.model_validate(response).final_text) or "")
