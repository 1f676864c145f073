"""One conversation in tau2's own orchestrator, which is stepped from outside so that every error surfaces.

tau2's Gymnasium wrapper runs the orchestrator in a thread, and turns an exception there into a reward of 0.
Import this file only after `load_registry`.
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tau2.agent.llm_agent import LLMAgent
from tau2.data_model.message import AssistantMessage, ToolCall, ToolMessage
from tau2.data_model.simulation import TerminationReason
from tau2.evaluator.evaluator import EvaluationType, evaluate_simulation
from tau2.orchestrator.orchestrator import Orchestrator, Role
from tau2.user.user_simulator import UserSimulator
from tau2.utils.llm_utils import to_litellm_messages
from tau2.utils.utils import get_now

from ng_core import ModelRef, OutputItem, Response
from ng_core.jsontext import Json
from ng_core.protocol.responses import ResponsesParams
from resources_servers.tau2_bench.config import Tau2Config
from resources_servers.tau2_bench.library import current_generate, load_registry
from resources_servers.tau2_bench.messages import (
    ModelTurn,
    arguments_of,
    judge_reply,
    responses_request,
    turns_with_calls,
    unusable_user,
    user_reply,
)


@dataclass(frozen=True)
class _Executed:
    name: str
    arguments: Json
    result: Any


class Simulation:
    """Use it from one thread.

    The model's calls arrive one by one, without the rest of their reply. So each runs at once, and the orchestrator
    gets the whole reply later, with the results that were kept.
    """

    def __init__(self, config: Tau2Config, task: Any, ask_model: Callable[[ModelRef, Json], Response]) -> None:
        self._config = config
        self._task = task
        self._ask_model = ask_model
        self._executed = deque[_Executed]()
        self._turns_recorded = 0
        current_generate.set(self._generate)

        self._environment = environment = load_registry().get_env_constructor(config.tau2_domain)()
        self._agent = LLMAgent(tools=environment.get_tools(), domain_policy=environment.get_policy(), llm="policy")
        user_tools = environment.get_user_tools(include=task.user_tools) if environment.user_tools else None
        user = UserSimulator(llm="user", instructions=str(task.user_scenario), tools=user_tools or None)
        limits = {"max_steps": config.max_messages, "max_errors": config.max_errors}
        self._orchestrator = Orchestrator(config.tau2_domain, self._agent, user, environment, task, **limits)
        self._orchestrator._run_start_time = get_now()
        self._orchestrator._run_start_perf = time.perf_counter()
        self._orchestrator.initialize()

    @property
    def system_prompt(self) -> str:
        return str(self._agent.system_prompt)

    @property
    def tools(self) -> list[Json]:
        return [tool.openai_schema["function"] for tool in self._agent.tools]

    @property
    def is_done(self) -> bool:
        return bool(self._orchestrator.done)

    @property
    def has_too_many_errors(self) -> bool:
        errors: int = self._orchestrator.num_errors + sum(call.result.error for call in self._executed)
        return errors >= self._config.max_errors

    def hear_user(self) -> str | None:
        """Let the user use its tools and speak. None if a limit has ended the conversation before it spoke."""
        orchestrator = self._orchestrator
        while not orchestrator.done and orchestrator.to_role != Role.AGENT:
            self._step()
        return orchestrator.message.content if orchestrator.from_role == Role.USER else None

    def execute(self, name: str, arguments: Json) -> str:
        call = ToolCall(name=name, arguments=copy.deepcopy(arguments), requestor="assistant")
        result = self._environment.get_response(call)
        self._executed.append(_Executed(name, arguments, result))
        return result.content or ""

    def record_calls(self, items: Sequence[OutputItem]) -> None:
        """Give the orchestrator the replies with tool calls that it does not have yet."""
        for turn in turns_with_calls(items)[self._turns_recorded :]:
            if self.is_done:
                return
            self._record(turn)
            self._turns_recorded += 1
        if self._executed and not self.is_done:
            raise RuntimeError(f"the tool {self._executed[0].name} has run, but the response lacks that call")

    def say(self, text: str) -> None:
        if text.strip():
            self._play(AssistantMessage(role="assistant", content=text))
        else:
            self.stop(TerminationReason.AGENT_ERROR)

    def stop(self, reason: Any = TerminationReason.MAX_STEPS) -> None:
        self._orchestrator.done = True
        self._orchestrator.termination_reason = reason

    def score(self) -> Json:
        """The reward, with tau2's reasons for it."""
        run = self._orchestrator._finalize()
        self._require_sound_user(run)
        info = evaluate_simulation(
            run, self._task, EvaluationType.ALL, solo_mode=False, domain=self._config.tau2_domain
        )
        reasons = info.model_dump(mode="json", exclude_none=True)
        return {"reward": info.reward, "tau2_termination": run.termination_reason.value, "reward_info": reasons}

    def _record(self, turn: ModelTurn) -> None:
        calls = []
        results = deque[Any]()
        for item, told in zip(turn.calls, turn.results, strict=True):
            arguments = arguments_of(item)
            waiting = self._executed[0] if self._executed else None
            if waiting and (waiting.name, waiting.arguments) == (item.name, arguments):
                self._executed.popleft()
                calls.append(ToolCall(id=item.call_id, name=item.name, arguments=arguments))
                results.append({"content": waiting.result.content, "error": waiting.result.error})
            else:
                # It never reached tau2, whose evaluator would run it if it knew the name.
                calls.append(ToolCall(id=item.call_id, name=f"refused {item.name}", arguments={}))
                results.append({"content": told, "error": True})
        self._play(AssistantMessage(role="assistant", content=turn.text or None, tool_calls=calls))
        self._environment.get_response = lambda call: ToolMessage(id=call.id, role="tool", **results.popleft())
        try:
            self._step()
        finally:
            del self._environment.get_response

    def _play(self, message: Any) -> None:
        self._agent.generate_next_message = lambda _, state: (message, state)
        self._step()

    def _step(self) -> None:
        self._orchestrator.step()
        self._orchestrator._check_termination()

    def _require_sound_user(self, run: Any) -> None:
        """tau2 gives 0 at its limits, also where it was mostly the user's tool calls that used them up."""
        results = [message for message in run.messages if message.role == "tool" and message.requestor == "user"]
        if run.termination_reason == TerminationReason.TOO_MANY_ERRORS:
            if 2 * sum(result.error for result in results) > self._orchestrator.num_errors:
                raise unusable_user("its tool calls kept failing")
        elif run.termination_reason == TerminationReason.MAX_STEPS:
            since_the_model = next(n for n, message in enumerate(reversed(run.messages)) if message.role == "assistant")
            if results and 2 * since_the_model > self._config.max_messages:
                raise unusable_user("it kept calling tools without answering")

    def _generate(self, *, model: str, messages: list[Any], tools: list[Any] | None = None, **_: Any) -> Any:
        """Takes the place of tau2's function of that name, for its user and its judge."""
        config = self._config
        request = responses_request(to_litellm_messages(messages), [tool.openai_schema for tool in tools or ()])
        if model != "user":
            judge = config.judge_model_server or config.user_model_server
            response = self._ask(judge, config.judge_responses_create_params, request)
            assertions = len(self._task.evaluation_criteria.nl_assertions)
            return AssistantMessage(role="assistant", content=judge_reply(response, assertions))
        turn = user_reply(self._ask(config.user_model_server, config.user_responses_create_params, request))
        calls = [ToolCall(id=call.call_id, name=call.name, arguments=arguments_of(call)) for call in turn.calls]
        return AssistantMessage(role="assistant", content=turn.text or None, tool_calls=calls or None)

    def _ask(self, model: ModelRef, params: ResponsesParams, request: Json) -> Response:
        return self._ask_model(model, params.model_dump(exclude_none=True) | request)
