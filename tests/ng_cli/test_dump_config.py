import subprocess
import sys

import pytest
import yaml

from tests.support.project import REPOSITORY, mesh

COMMANDS = ["ng_run", "ng_serve", "ng_dump_config", "ng_collect_rollouts", "ng_status"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_settings(project, command):
    text = project.run(command, "--help").stdout
    assert f"  {command} " in text
    assert "Settings:" in text
    assert "None" not in text


def test_explain_names_the_file_and_line_of_each_value(project):
    project.write("a.yaml", "seed: 1\nlimit: 2\n")
    dump = project.run("ng_dump_config", "+config_paths=[a.yaml]", "+seed=3", "+explain=true").stdout
    assert dump.splitlines()[:2] == ["seed: 3  # command line", "limit: 2  # a.yaml:2"]


def test_what_merged_is_printed_in_spite_of_errors(project):
    project.write("mesh.yaml", mesh(agent={"max_stpes": 3}))
    result = project.run("ng_dump_config", "+config_paths=[mesh.yaml]", status=2)
    assert yaml.safe_load(result.stdout) == mesh(agent={"max_stpes": 3})
    assert "did you mean 'max_steps'?" in result.stderr


def test_the_placement_is_shown_as_comments(project):
    project.write("mesh.yaml", mesh(cluster={"n_gpus_per_node": 4, "component_placement": {"env": "2-3"}}))
    dump = project.run("ng_dump_config", "+config_paths=[mesh.yaml]").stdout
    assert dump.endswith("# Placement on 1 node with 4 GPUs\n#   env: node 0 GPU 2, node 0 GPU 3 (replicas 2)\n")
    assert yaml.safe_load(dump)["env"]["resources_servers"]["example_simple_weather"] == {"replicas": 2}


def test_secrets_are_masked_wherever_they_flow(project):
    vague = {name: f"canary-{name}" for name in ("WANDB_KEY", "db_pass", "client_secret_1", "hfToken")}
    project.env |= {"SERVICE_API_KEY": "canary-environment"}
    project.write("env.yaml", {"db_password": "canary", "pin_secret": 96, "harmless": "canary-typed", **vague})
    fields = {
        "model_name": "m",
        "api_key": "${harmless}",
        "openai_api_kye": "canary-misspelt",
        "openai_base_url": "http://user:canary-url@host/v1?key=canary-query",
        "openai_default_headers": {"X-Custom": "canary-header"},
        "extra_body": {"dsn": "db://x${db_password}x", "pin": "${pin_secret}", "env": "${oc.env:SERVICE_API_KEY}"},
    }
    local = {"responses_api_models": {"transformers_model": {"max_new_tokens": 96}}}
    project.write("mesh.yaml", mesh({"openai_model": fields}, local=local, eos_token="</s>"))
    for explain in ("false", "true"):
        result = project.run("ng_dump_config", "+config_paths=[mesh.yaml]", f"+explain={explain}", status=2)
        assert "canary" not in result.output
        dump = yaml.safe_load(result.stdout)
        extra = dump["model"]["responses_api_models"]["openai_model"]["extra_body"]
        assert extra == {"dsn": "db://x***x", "pin": "***", "env": "***"}
        assert (dump["local"], dump["eos_token"]) == (local, "</s>")


def test_a_syntax_error_does_not_quote_its_line(project):
    project.write("env.yaml", 'policy_api_key: "canary\n')
    result = project.run("ng_dump_config", "+policy_api_key", "canary", status=2)
    assert "env.yaml:2" in result.stderr
    assert "canary" not in result.output


def test_validation_imports_nothing_heavy(project):
    code = (
        "import sys, ng_cli.commands as c\n"
        "arguments = ['+config_paths=[configs/prod.yaml]', '+m.models_servers.openai_model.model=m']\n"
        "assert not c.CommandLine('ng_run', [], arguments, ['config_paths']).load().errors\n"
        "print(*{'torch', 'transformers', 'sympy', 'pyarrow', 'uvicorn', 'aiohttp'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_every_servers_config_can_be_read_without_its_extras():
    """Compose's `mesh_config` reads them all, and has none."""
    modules = [".".join(file.parts[-3:-1]) + ".app" for file in REPOSITORY.glob("*_server*/*/app.py")]
    code = "import sys; sys.modules |= dict.fromkeys(['numpy', 'torch', 'transformers']); import "
    subprocess.run([sys.executable, "-c", code + ", ".join(modules)], check=True)


def test_an_accent_in_an_ascii_locale(project):
    project.env |= {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    project.write("mesh.yaml", {"model": {"responses_api_models": {"mock_model": {"replies": ["café"]}}}})
    assert "café" in project.run("ng_dump_config", "+config_paths=[mesh.yaml]").stdout
