"""The manual's examples run, and its links and API list are current."""

import ast
import json
import re
import shlex

import pytest

import ng_core
from docs import make_reference
from ng_core.config.implementations import built_ins
from ng_core.config.schema import OpaqueConfig
from ng_core.config.settings import Settings
from tests.support.project import REPOSITORY, mesh, request

AGENTS = (REPOSITORY / "docs/agents.md").read_text()
ENVIRONMENTS = (REPOSITORY / "docs/environments.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def write_named_files(project, text):
    for name, content in re.findall(r"^`(\w+\.\w+)`\n\n```\w+\n(.*?)```", text, re.DOTALL | re.MULTILINE):
        project.write(name, content)


def mean_reward(project):
    return json.loads((project.folder / "results/rollouts_metrics.json").read_text())["mean_reward"]


def test_the_environment_tutorial(project):
    write_named_files(project, ENVIRONMENTS)
    project.run(*shlex.split(blocks(ENVIRONMENTS, "sh")[0]))
    assert mean_reward(project) == 0.5


@pytest.mark.lifecycle
def test_the_conversation(project):
    text = (REPOSITORY / "docs/conversations.md").read_text()
    write_named_files(project, text)
    project.run(*shlex.split(blocks(text, "sh")[0]))
    assert f"the mean reward is {mean_reward(project):.3f}." in text


@pytest.mark.slow
def test_the_comparison(project):
    text = (REPOSITORY / "docs/comparing.md").read_text()
    write_named_files(project, text)
    printed = [project.run(*shlex.split(line)).stdout for line in blocks(text, "sh")[0].splitlines()][-1]
    _, _, *rows = blocks(text, "text")[0].splitlines()
    assert [row.split() for row in rows] == [line.split() for line in printed.splitlines()[-3:]]


def test_the_agent_of_your_own(project):
    write_named_files(project, AGENTS)
    project.write("my_tasks.jsonl", [{"question": "What is 2 + 2?", "answer": "4"}])
    project.write("env.yaml", {"policy_model": {"responses_api_models": {"mock_model": {"replies": ["It is 4."]}}}})
    project.run(*shlex.split(blocks(AGENTS, "sh")[0]))
    assert mean_reward(project) == 1


@pytest.mark.parametrize(
    "name",
    [
        "agents",
        "config",
        "datasets",
        "feedback",
        "migrating",
        "robots",
        "simulators",
        "supervised",
        "tinker",
        "training",
    ],
)
def test_whole_configs_are_valid(project, name):
    text = (REPOSITORY / f"docs/{name}.md").read_text()
    write_named_files(project, text)
    for data in ("train.jsonl", "test.jsonl"):
        project.write(data, [{"question": "What is 2 + 2?", "answer": "4"}])
    # A block that includes no other file is a fragment.
    configs = [block for block in blocks(text, "yaml") if block.startswith("config_paths:")]
    assert configs
    for config in configs:
        project.write("example.yaml", config)
        project.run("ng_dump_config", "+config_paths=[example.yaml]")


def test_the_readmes_environment(project):
    project.write("env.py", blocks((REPOSITORY / "README.md").read_text(), "python")[0])
    add = {"tool_calls": [{"name": "add", "arguments": {"amount": 2}}]}
    project.write("mesh.yaml", mesh({"mock_model": {"replies": [add, "Done."]}}, {"mine": {"entrypoint": "env.py"}}))
    project.prompts(3, target=2)
    project.collect()
    project.assert_each_scored_once(3)


def test_the_servers_of_the_contributors_guide(project):
    write_named_files(project, (REPOSITORY / "CONTRIBUTING.md").read_text())
    config = mesh(
        {"parrot": {"entrypoint": "parrot.py", "model_name": "parrot"}}, {"shout": {"entrypoint": "shout.py"}}
    )
    for name in ("loud", "counting"):
        fields = {"entrypoint": f"{name}.py", "model_server": "model", "resources_server": "env"}
        config[name] = {"responses_api_agents": {name: fields}}
    running = project.start_mesh(config)
    scored = request(f"{running.url('loud')}/run", {"responses_create_params": {"input": "hello"}}).json
    assert (scored["reward"], scored["response"]["output"][0]["content"][0]["text"]) == (1, "HELLO!")
    assert request(f"{running.url('counting')}/count", {"text": "one two"}).json == {"words": 2}


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_that_are_named_exist(page):
    paths = re.findall(r"`((?:ng_|rollmesh|tests|\w+_server)\w*/[\w/.]*)`", (REPOSITORY / page).read_text())
    assert len(paths) > 5
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_every_public_name_is_documented():
    assert [name for name in ng_core.__all__ if f"| `{name}" not in ENVIRONMENTS] == []


def test_the_reference_is_current():
    current = make_reference.PAGE.read_text() == make_reference.render()
    assert current, "docs/reference.md is stale; run: python -m docs.make_reference"


def undescribed(model, prefix):
    for name, field in model.model_fields.items():
        if not field.description:
            yield prefix + name
        for suffix, block in make_reference.blocks_in(field.annotation):
            yield from undescribed(block, f"{prefix}{name}{suffix}.")


def test_every_config_field_has_a_description():
    models = {"": Settings, "a server with a url: ": OpaqueConfig}
    for implementations in make_reference.implementations().values():
        models |= {f"{name}: ": implementation.config_type() for name, implementation in implementations.items()}
    assert [path for prefix, model in models.items() for path in undescribed(model, prefix)] == []


def test_the_reference_has_each_setting_once_and_no_heading_twice():
    page = make_reference.render()
    keys = re.findall(r"^\| `(\w+)` ", page.partition("\n## Common fields")[0], re.MULTILINE)
    assert sorted(keys) == sorted(Settings.model_fields)
    anchors = [make_reference.anchor(heading) for heading in re.findall(r"^#+ (.*)", page, re.MULTILINE)]
    assert len(anchors) == len(set(anchors))


def test_the_reference_lists_a_commands_shared_settings():
    section = make_reference.render().partition("### `ng_status`")[2].partition("\n#")[0]
    assert "`head_server`, `mesh_token`" in section


def test_every_shipped_environment_is_in_the_table():
    table = ENVIRONMENTS.partition("## Shipped environments")[2].partition("\n## ")[0]
    assert [name for name in built_ins("resources_servers") if f"`{name}`" not in table] == []


def test_troubleshooting_quotes_real_messages():
    files = [file for folder in ("ng_*", "rollmesh", "*_server*") for file in REPOSITORY.glob(f"{folder}/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = re.findall(r"^\| `([^`]+)` \|", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quotes) > 20
    assert [part for quote in quotes for part in quote.split("…") if part.strip() not in texts] == []


@pytest.mark.parametrize(
    "page", sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]), ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text(errors="replace")  # It may be a picture.
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
