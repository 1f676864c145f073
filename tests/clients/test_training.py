"""Training through real clients: the trainer's log-probs are the sampler's."""

import pytest

from ng_core.protocol.episode import Episode
from tests.support.catalogues import interpreter_with
from tests.support.clients.offline import offline_project
from tests.support.clients.pupil import save_pupil
from tests.support.families import HERMES_CALL, HERMES_CALLS, Format, chatml, tokenizer_for
from tests.support.models import SMOL
from tests.support.training import lines, start_training, step_rows, write_task

pytestmark = pytest.mark.timeout(900)

STEPS = 3
THROUGH_ANTHROPIC = """
    import anthropic

    def solve(task, base_url):
        @anthropic.beta_tool
        def look() -> str:
            '''Look at the colour.'''
            return task["colour"]

        client = anthropic.Anthropic(base_url=base_url, api_key="unused")
        messages = [{"role": "user", "content": "guess"}]
        runner = client.beta.messages.tool_runner(
            model="policy", max_tokens=3, tools=[look], messages=messages, max_iterations=2
        )
        return "".join(block.text for block in runner.until_done().content if block.type == "text")
"""
THROUGH_PYDANTIC_AI = """
    from typing import Literal
    from pydantic import BaseModel
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    class Guess(BaseModel):
        colour: Literal["red", "green", "blue"]

    async def solve(task, base_url):
        model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key="unused"))
        result = await Agent(model, output_type=Guess).run("Guess the colour.")
        return result.output.colour
"""


def train(project, model, code, *, max_new_tokens, **agent_fields):
    """Check each step, and return the trajectories that were trained on."""
    engine = ("transformers_model", {"max_new_tokens": max_new_tokens})
    sizes = {"max_steps": STEPS, "groups_per_step": 2, "group_size": 8, "save_episodes": 16}
    config = write_task(project, model, engine=engine, **sizes)
    project.write("mine.py", code)
    fields = config["agent"]["responses_api_agents"].pop("simple_agent")
    del fields["max_steps"]
    config["agent"]["responses_api_agents"]["python_agent"] = fields | {"function": "mine.py:solve", **agent_fields}
    project.write("mesh.yaml", config)
    start_training(project).ends_with(0, 600)
    rows = step_rows(project)
    assert len(rows) == STEPS
    for row in rows:
        print({name: row[name] for name in ("logprob_abs_diff", "grad_norm", "reward_mean")})
        assert (row["scored"], row["failed"]) == (16, 0)
        assert row["grad_norm"] > 0
        assert row["logprob_abs_diff"] < 1e-3
    episodes = [row["episode"] for path in project.folder.glob("run/episodes/step_*.jsonl") for row in lines(path)]
    trajectories = [one for episode in episodes for one in Episode.model_validate(episode).trajectories]
    assert len(trajectories) == STEPS * 16
    assert all(len(trajectory.sequences) == 1 for trajectory in trajectories)
    return trajectories


@pytest.mark.training
def test_through_the_anthropic_sdk(tmp_path, guesser):
    with offline_project(tmp_path) as project:
        trajectories = train(project, guesser, THROUGH_ANTHROPIC, max_new_tokens=3)
    # It guesses at once, or calls the tool first.
    assert {len(trajectory.turns) for trajectory in trajectories} == {1, 2}


@pytest.mark.parametrize(
    "vocabulary", [pytest.param("bytes", marks=pytest.mark.training), pytest.param("SmolLM2", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_through_pydantic_ai_with_an_output_type(tmp_path, vocabulary):
    import transformers

    if vocabulary == "bytes":
        # A random model that may reason first would never stop doing so.
        tokenizer = tokenizer_for(Format("hermes", chatml(HERMES_CALLS, thought=""), HERMES_CALL))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    python = str(interpreter_with("pydantic_ai"))
    # Its weights are random, so only the grammar makes its replies valid.
    model = save_pupil(tmp_path / "model", tokenizer)
    with offline_project(tmp_path) as project:
        trajectories = train(project, model, THROUGH_PYDANTIC_AI, max_new_tokens=400, python=python)
    assert all("final_result" in turn.grammar for trajectory in trajectories for turn in trajectory.turns)
