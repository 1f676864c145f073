import pytest


def test_a_number_too_large_to_divide_is_the_models_mistake(project):
    project.run("ng_init", "mine")
    call = {"tool_calls": [{"name": "divide", "arguments": f'{{"a": {10**400}, "b": 1}}'}]}
    model = {"responses_api_models": {"mock_model": {"replies": [call, "I give up."]}}}
    project.write("mesh.yaml", {"config_paths": ["mine/config.yaml"], "policy_model": model})
    project.prompts(1, answer=1)
    project.collect()
    project.assert_each_scored_once(1, reward=0)


def test_nothing_is_overwritten(project):
    project.write("mine/tasks.jsonl", "my own")
    assert "there is already mine/tasks.jsonl" in project.run("ng_init", "mine", status=2).stderr
    assert [(path.name, path.read_text()) for path in (project.folder / "mine").iterdir()] == [
        ("tasks.jsonl", "my own")
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../<script>\x1b[2J", r"'../<script>\x1b[2J' can't be a name"),
        ("seed", "such as seed_env"),
        ("api_keys", "such as my_env"),
    ],
)
def test_unusable_names(project, name, message):
    assert message in project.run("ng_init", name, status=2).stderr
    assert not [path for path in project.folder.iterdir() if path.is_dir()]
