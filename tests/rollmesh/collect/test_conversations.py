"""Conversations and generated tasks, from collecting to re-scoring and export."""

import json

import pytest

from tests.support.project import mesh

pytestmark = pytest.mark.lifecycle
INTERVIEW = """
    from ng_core import Environment, EnvironmentConfig, ModelRef, Verdict, tool

    class Config(EnvironmentConfig):
        user_model: ModelRef
        prize: float = 1
        greeting: str = "Hello"

    class Interview(Environment):
        config: Config
        turns = 0

        @classmethod
        def generate_tasks(cls, config, split):
            # Training's first two are validation's too.
            for n in range(2) if split == "validation" else range(5):
                yield {"n": n}

        def opening_turn(self):
            return f"{self.config.greeting} {self.task.n}"

        async def user_turn(self, response):
            self.turns += 1
            self.reward_turn(0.25)
            if self.turns == 2:
                self.end_episode()
            asked = await self.ask_model(self.config.user_model, {"input": f"You said {response.final_text}"})
            return asked.final_text

        def verify(self, response):
            return self.config.prize * self.task.n
"""
MESH = ("+config_paths=[mesh.yaml]", "+output_jsonl_fpath=out.jsonl")


def write_mesh(project, environment=INTERVIEW, user=None, **more):
    project.write("env.py", environment)
    user_model = {"responses_api_models": {"mock_model": user or {}}}
    resources = {"mine": {"entrypoint": "env.py", "user_model": "user"}}
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["one", "two"]}}, resources, user=user_model, **more))


def lines(project, name):
    return [json.loads(line) for line in (project.folder / name).read_text().splitlines()]


def test_generated_conversations_are_saved_resumed_exported_and_scored_again(project):
    write_mesh(project)
    project.run("ng_collect_rollouts", *MESH)
    records = project.records()
    assert [(record["n"], record["reward"], record["turn_rewards"]) for record in records] == [
        (0, 0.5, [0.25, 0.25]),
        (1, 1.5, [0.25, 1.25]),
    ]
    assert "Nothing to do" in project.run("ng_collect_rollouts", *MESH).output

    project.run("ng_export", "out.jsonl")
    [example] = lines(project, "out_sft.jsonl")
    assert [(message["role"], message["content"]) for message in example["messages"]] == [
        ("user", "Hello 1"),
        ("assistant", "one"),
        ("user", "You said one"),
        ("assistant", "two"),
        ("user", "You said two"),
    ]

    # The simulated user would now fail, so its turns can only come from the saved rollouts.
    write_mesh(project, user={"replies": [{"error": "refused"}]})
    project.run("ng_reverify", "out.jsonl", MESH[0], "+env.prize=3")
    rescored = project.records("out_reverified.jsonl")
    assert [record["turn_rewards"] for record in rescored] == [[0.25, 0.25], [0.25, 3.25]]
    assert [record["response"] for record in rescored] == [record["response"] for record in records]

    project.run("ng_reverify", "out.jsonl", MESH[0], "+env.greeting=Hi", "+overwrite=true", status=1)
    errors = [failure["error"] for failure in project.records("out_reverified_failures.jsonl")]
    assert {error["type"] for error in errors} == {"not_replayable"}
    assert "now says 'Hi 0' where the response has 'Hello 0'" in errors[0]["message"]


def test_a_running_mesh_gives_the_training_split_and_takes_a_table_without_prompts(project):
    write_mesh(project)
    running = project.start("ng_run", MESH[0], "+head_server.port=0").ready()
    attached = (f"+head_server.url={running.head}", MESH[1], "+overwrite=true")
    project.run("ng_collect_rollouts", *attached, "+dataset_split=train", "+limit=2")
    assert [record["n"] for record in project.records()] == [2, 3]
    project.write("tasks.jsonl", [{"n": 7}, {"n": 8, "prompt": "Be brief."}])
    project.run("ng_collect_rollouts", *attached, "+input_jsonl_fpath=tasks.jsonl")
    assert [record["reward"] for record in project.records()] == [7.5, 8.5]
    assert [len(record["responses_create_params"]["input"]) for record in project.records()] == [0, 1]


def test_an_outage_of_the_simulated_user_is_a_failure_that_keeps_the_conversation(project):
    write_mesh(project, user={"replies": [{"error": "upstream_rejected"}]})
    project.run("ng_collect_rollouts", *MESH, "+limit=1", status=1)
    [failure] = project.failures()
    assert (failure["error"]["server"], "reward" in failure) == ("user", False)
    assert [item["role"] for item in failure["response"]["output"]] == ["user", "assistant"]


def test_a_secret_that_was_drawn_at_random_is_not_scored_against_another(project):
    drawn = "        def setup(self): self.secret = __import__('random').random()\n\n        def opening_turn"
    write_mesh(project, INTERVIEW.replace("        def opening_turn", drawn))
    project.run("ng_collect_rollouts", *MESH, "+limit=1")
    project.run("ng_reverify", "out.jsonl", MESH[0], status=1)
    [failure] = project.records("out_reverified_failures.jsonl")
    assert "self.secret starts with another value" in failure["error"]["message"]


def test_a_generator_that_fails_is_named(project):
    write_mesh(project, INTERVIEW.replace('yield {"n": n}', 'yield {"n": 1 / n}'))
    assert "generate_tasks failed: ZeroDivisionError" in project.run("ng_collect_rollouts", *MESH, status=2).output


TOOLS = """
    from ng_core import Environment, Verdict, tool

    class Tools(Environment):
        @tool
        def dump(self):
            self.reward_turn(-1)
            return "<" + "x" * 4_000_000 + ">"

        @tool
        def submit(self):
            self.end_episode()
            return "ok"

        def verify(self, response):
            return Verdict(reward=3, cut=response.is_cut)

    class Chosen(Tools):
        def tools_for_rollout(self):
            return ["dump", "submit"] if self.task.n else ["submit"]
"""


def test_a_further_tool_server_cannot_give_rewards(project):
    project.write("env.py", TOOLS)
    side = {"resources_servers": {"mine": {"entrypoint": "env.py:Tools"}}}
    model = {"mock_model": {"replies": [{"tool_calls": [{"name": "dump"}]}, "Done."]}}
    project.write("mesh.yaml", mesh(model, agent={"tool_servers": ["side"]}, side=side))
    project.prompts(1)
    project.collect(status=1)
    assert "tool_servers give no reward" in project.failures()[0]["error"]["message"]


@pytest.mark.parametrize("name", ["Tools", "Chosen"])
def test_a_long_result_is_cut_and_a_tool_ends_the_episode(project, name):
    project.write("env.py", TOOLS)
    replies = [{"tool_calls": [{"name": tool}]} for tool in ("unknown", "dump", "submit", "dump")]
    project.write("mesh.yaml", mesh({"mock_model": {"replies": replies}}, {"mine": {"entrypoint": f"env.py:{name}"}}))
    project.prompts(2)
    project.collect("+agent.max_tool_output=60")
    first, second = project.records()
    assert (second["turn_rewards"], second["termination"], second["cut"]) == ([0, -1, 3], "completed", False)
    assert second["response"]["output"][3]["output"] == (
        f"<{'x' * 29}\n[... output cut: 3999942 of 4000002 characters left out ...]\n{'x' * 29}>"
    )
    assert first["reward"] == (3 if name == "Chosen" else 2)
