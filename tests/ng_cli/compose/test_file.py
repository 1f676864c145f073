"""What ng_compose writes and refuses. Nothing here needs Docker."""

import os
import re

import pytest
import yaml

from ng_cli.commands import ng_compose
from ng_core.config.load import load_config
from tests.support.project import REPOSITORY, mesh


@pytest.fixture
def compose(project, capsys, monkeypatch):
    """The file for a config, or what is said of one that is refused."""
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def compose(config, *arguments, status=0):
        project.write("mesh.yaml", config)
        assert ng_compose(["+config_paths=[mesh.yaml]", *arguments], standalone_mode=False) == status
        return capsys.readouterr().err if status else yaml.safe_load((project.folder / "compose.yaml").read_text())

    return compose


def config_inside(service):
    """The config as ng_serve reads it in that container."""
    arguments = [*service["entrypoint"][1:], *service["command"]]
    assert not any("$" in argument.replace("$$", "") for argument in arguments)
    config = load_config([argument.replace("$$", "$") for argument in arguments])
    assert config.problems == []
    return config


def binds(service):
    return {mount["target"]: mount["read_only"] for mount in service["volumes"] if isinstance(mount, dict)}


def test_the_shipped_file_is_what_ng_compose_writes(project):
    project.run("ng_compose", "+config_paths=[configs/containers.yaml]", "+compose.build_context=.")
    assert (project.folder / "compose.yaml").read_text() == (REPOSITORY / "compose.yaml").read_text()


def test_the_shipped_file_trains_only_when_asked(project):
    services = yaml.safe_load((REPOSITORY / "compose.yaml").read_text())["services"]
    assert {name: service["profiles"] for name, service in services.items() if "profiles" in service} == {
        "trainer": ["train"]
    }
    assert [name for name in services if services[name]["build"]["target"] == "full"] == ["policy_model", "trainer"]
    assert str(config_inside(services["trainer"]).servers["trainer"].valid.folder) == "/results/training/trial"


def test_every_replica_gets_an_address_of_its_own_and_a_chosen_port_stays(compose):
    config = mesh(
        agent={"replicas": 2, "port": 11002, "host": "10.1.1.1"}, far={"agent_servers": {"x": {"url": "http://a"}}}
    )
    services = compose(config)["services"]
    assert {key: spec.valid.public_url for key, spec in config_inside(services["env"]).servers.items()} == {
        "model": ["http://model:11001"],
        "env": ["http://env:11004"],
        "agent": ["http://agent:11002", "http://agent:11003"],
        "far": [],
    }
    assert {name: service["ports"] for name, service in services.items() if "ports" in service} == {
        "head_server": ["127.0.0.1:11000:11000"],
        "agent": ["127.0.0.1:11002:11002", "127.0.0.1:11003:11003"],
    }
    assert "far" not in services


def test_text_stays_text_and_files_outside_the_folder_are_mounted(project, compose, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "a $b, c"
    data = project.write(outside / "rows.jsonl", [])
    include = project.write(outside / "more.yaml", {"config_paths": []})
    (outside / "model").mkdir()
    output = outside / "${out}"
    config = mesh(agent={"datasets": [{"jsonl_fpath": str(data)}]}, config_paths=[str(include)])
    config |= {"output_dir": str(output).replace("${", r"\${")}
    reply = '+model.replies=["It costs $5: ${oc.env:PRICE,6}"]'
    service = compose(config, reply, f"+model.model_name={outside}/model")["services"]["model"]
    inside = config_inside(service)
    assert (inside.servers["model"].valid.replies[0].text, inside.settings.output_dir) == ("It costs $5: 6", output)
    assert "PRICE" in service["environment"]
    expected = {project.folder: True, data: True, include: True, outside / "model": True, output: False}
    assert binds(service) == {str(path).replace("$", "$$"): read_only for path, read_only in expected.items()}
    assert output.stat().st_uid == int(re.search(r"\d+", service["user"])[0]) != 0


def test_a_path_from_the_home_folder_leads_to_the_same_file(project, compose, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    project.write(home / "rows.jsonl", [])
    service = compose(mesh(agent={"datasets": [{"jsonl_fpath": "~/rows.jsonl"}]}))["services"]["agent"]
    assert binds(service)["/home/rollmesh/rows.jsonl"]


def test_the_servers_that_a_worker_brings_along_get_services(compose):
    services = compose({"worker": {"agent_servers": {"rollout_worker": {"type": "mock", "model_server": None}}}})[
        "services"
    ]
    inside = config_inside(services["worker_resources"]).servers["worker_resources"].valid
    assert (inside.public_url, inside.require_expected) == (["http://worker_resources:11003"], False)


def test_secrets_stay_out(project, compose, monkeypatch):
    config = mesh({"openai_model": {"model_name": "m"}})
    assert compose(config)["secrets"]["env.yaml"]["file"] == f"${{NG_ENV_FILE:-{os.devnull}}}"
    project.write("env.yaml", {"policy_api_key": "sk-in-env-yaml"})
    monkeypatch.setenv("NG_MESH_TOKEN", "token-in-the-environment")
    assert compose(config)["secrets"]["env.yaml"]["file"] == "${NG_ENV_FILE:-./env.yaml}"
    assert not re.search("sk-in|token-in", (project.folder / "compose.yaml").read_text())


def test_gpus_and_an_engine_service(compose):
    engine = {
        "model_name": "Qwen/Qwen3-4B",
        "launch": True,
        "engine_args": ["--log-level", "$x"],
        "engine_env": {"A": 1},
    }
    judge = {"responses_api_models": {"transformers_model": {"device": "cpu"}}}
    config = mesh(
        {"sglang_model": engine}, judge=judge, trainer={"trainer_server": {"policy_trainer": {"model_server": "model"}}}
    )

    def with_gpus(*arguments):
        return [name for name, service in compose(config, *arguments)["services"].items() if "deploy" in service]

    assert with_gpus() == ["model_engine_0"]
    assert with_gpus("+compose.gpus=true") == ["trainer", "model_engine_0"]
    assert with_gpus("+compose.gpus=false", "+judge.device=cuda:1") == ["judge"]
    services = compose(config)["services"]
    command = " ".join(services["model_engine_0"]["entrypoint"])
    assert command.startswith("python3 -m sglang.launch_server --model-path Qwen/Qwen3-4B ")
    assert " --host 0.0.0.0 --port 30000 " in command
    assert command.endswith("--log-level $$x")
    assert "A=1" in services["model_engine_0"]["environment"]
    model = config_inside(services["model"]).servers["model"].valid
    assert (model.launch, model.base_url) == (False, ["http://model_engine_0:30000"])
    assert services["model"]["build"]["target"] == "slim"


def test_a_placement_means_the_same_in_containers(compose):
    services = compose({"config_paths": ["configs/train_qwen_8gpu.yaml"]}, "+policy_model.tp_size=2")["services"]
    engines = ["policy_model_engine_0", "policy_model_engine_1"]
    assert [name for name in services if "deploy" in services[name]] == ["trainer", *engines]
    assert [services[name]["environment"][-1] for name in engines] == [
        f"CUDA_VISIBLE_DEVICES={n}" for n in ("4,5", "6,7")
    ]
    inside = config_inside(services["trainer"])
    assert inside.servers["policy_model"].valid.base_url == [f"http://{name}:30000" for name in engines]
    assert {key: placed.slots for key, placed in inside.placement.servers.items()} == {"trainer": [(0, (0, 1, 2, 3))]}
    assert inside.servers["trainer"].valid.ranks == 4


def test_the_builds_ask_for_what_the_dockerfile_has(compose):
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    for service in compose({"config_paths": ["configs/terminal.yaml"]})["services"].values():
        base, extras = service["build"]["args"][:2]
        assert service["build"]["context"] == str(REPOSITORY)
        assert f"ARG {base.replace('${NG_BASE_IMAGE:-', '').rstrip('}')}\n" in dockerfile
        assert f" AS {service['build']['target']}\n" in dockerfile
        assert ("docker" in extras) == (service["command"] == ["+server=sandbox"])


ENGINE = {"model_name": "m", "launch": True}


@pytest.mark.parametrize(
    ("config", "argument", "message"),
    [
        ({}, "+log_level=info", "there are no servers to run"),
        (mesh({"openai_model": {"model_name": "m"}}), "+policy_api_key=abc", "+policy_api_key would put a secret"),
        (mesh(), "+mesh_token=my-own-token", "+mesh_token would put a secret"),
        (mesh({"sglang_model": ENGINE}), "+model.engine_env.HF_TOKEN=${log_level}", "would put a secret"),
        (mesh(agent={"python": "python3"}), "+log_level=info", "pass ~agent.python"),
        (mesh(Env=mesh()["env"]), "+log_level=info", "two services would be named 'env'"),
        (mesh(), "+compose.file=mesh.yaml", "mesh.yaml exists and is not from ng_compose"),
        (mesh(), "+compose.gpu=true", "did you mean 'gpus'"),
        (mesh(), "+output_dir=mesh.yaml/out", "can't write"),
        (mesh(), "+cluster={n_nodes:2,n_gpus_per_node:0,component_placement:{env:1}}", "Compose runs on one"),
        (mesh(), "+head_server.port=65535", "no port is left"),
    ],
)
def test_refusals(project, compose, config, argument, message):
    assert message in compose(config, "+log_level=debug", argument, status=2)
    assert not (project.folder / "compose.yaml").exists()


def test_an_environment_with_mcp_servers_gets_that_extra(compose):
    config = mesh(resources={"library_judge_math": {"mcp_servers": {"mine": {"command": "serve"}}}})
    assert "EXTRAS=math,mcp" in compose(config)["services"]["env"]["build"]["args"]
