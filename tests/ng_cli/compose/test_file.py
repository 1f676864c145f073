"""What ng_compose writes and refuses. Nothing here starts a container."""

import os
import re
import shutil

import pytest
import yaml

from ng_cli.commands import ng_compose
from ng_cli.compose.brief import Brief
from ng_core.config.load import load_config
from ng_core.protocol.errors import UsageError
from resources_servers.sandbox.compose.program import find_compose
from tests.support.containers import run
from tests.support.project import REPOSITORY, mesh
from tests.support.sandboxes import harbor_task, require_compose_2, sandbox_block

TOKENS = {"model": {"transformers_model": {}}}
GRADER = """
    from pathlib import Path
    from ng_core import Environment, EnvironmentConfig

    class Config(EnvironmentConfig):
        answers: Path
        salt: str

    class Mine(Environment):
        config: Config

        def verify(self, response):
            import rules.exact
"""


def trainer(**fields):
    return {"trainer_server": {"policy_trainer": {"model_server": "model", **fields}}}


PLACED = mesh(
    {"transformers_model": {}},
    judge={"responses_api_models": {"transformers_model": {}}},
    trainer=trainer(),
    cluster={"n_gpus_per_node": 8, "component_placement": {"model": "2,5", "trainer": "6-7"}},
)


@pytest.fixture
def compose(project, capsys, monkeypatch):
    """The file for a config, or what is said of one that is refused."""
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def compose(config, *arguments, status=0):
        project.write("mesh.yaml", config)
        assert ng_compose(["+config_paths=[mesh.yaml]", *arguments], standalone_mode=False) == status
        return capsys.readouterr().err if status else yaml.safe_load((project.folder / "compose.yaml").read_text())

    return compose


def config_inside(services):
    """The config as its own service reads it."""
    arguments = services["mesh_config"]["entrypoint"][5:]
    assert not any("$" in argument.replace("$$", "") for argument in arguments)
    config = load_config([argument.replace("$$", "$") for argument in arguments])
    assert config.problems == []
    return config


def named_volumes(service):
    return {mount.partition(":")[0] for mount in service["volumes"] if isinstance(mount, str) and mount[0].isalpha()}


def binds(service):
    return {mount["target"]: mount["read_only"] for mount in service["volumes"] if isinstance(mount, dict)}


def reserved(services):
    devices = {
        name: s["deploy"]["resources"]["reservations"]["devices"] for name, s in services.items() if "deploy" in s
    }
    return {name: device.get("device_ids") or device["count"] for name, [device] in devices.items()}


def test_the_shipped_file_is_what_ng_compose_writes(project):
    # It runs in a checkout, where names lead to these.
    for folder in ("configs", "resources_servers/library_judge_math/data"):
        shutil.copytree(REPOSITORY / folder, project.folder / folder)
    project.run("ng_compose", "+config_paths=[configs/containers.yaml]", "+compose.build_context=.")
    assert (project.folder / "compose.yaml").read_text() == (REPOSITORY / "compose.yaml").read_text()


def test_the_shipped_file_trains_only_when_asked(project):
    services = yaml.safe_load((REPOSITORY / "compose.yaml").read_text())["services"]
    assert {name: service["profiles"] for name, service in services.items() if "profiles" in service} == {
        "trainer": ["train"]
    }
    assert [name for name in services if services[name]["build"]["target"] == "full"] == ["policy_model", "trainer"]
    assert str(config_inside(services).servers["trainer"].valid.folder) == "/results/training/trial"


def test_every_replica_gets_an_address_of_its_own_and_a_chosen_port_stays(compose):
    config = mesh(
        agent={"replicas": 2, "port": 11002, "host": "10.1.1.1"}, far={"agent_servers": {"x": {"url": "http://a"}}}
    )
    services = compose(config)["services"]
    assert {key: spec.valid.public_url for key, spec in config_inside(services).servers.items()} == {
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
    services = compose(config, reply, f"+model.model_name={outside}/model")["services"]
    inside, service = config_inside(services), services["mesh_config"]
    assert (inside.servers["model"].valid.replies[0].text, inside.settings.output_dir) == ("It costs $5: 6", output)
    assert "PRICE" in service["environment"]
    expected = (project.folder, data, include, outside / "model")
    assert binds(service) == {str(path).replace("$", "$$"): True for path in expected}
    assert output.stat().st_uid == int(re.search(r"\d+", service["user"])[0]) != 0


def test_a_path_from_the_home_folder_leads_to_the_same_file(project, compose, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    project.write(home / "rows.jsonl", [])
    services = compose(mesh(agent={"datasets": [{"jsonl_fpath": "~/rows.jsonl"}]}, trainer=trainer(), **TOKENS))
    given = [name for name, service in services["services"].items() if "/home/rollmesh/rows.jsonl" in binds(service)]
    assert given == ["mesh_config", "trainer"]


def test_each_service_is_given_only_its_own_files_and_variables(project, compose):
    project.write("env.yaml", {"policy_api_key": "sk-1"})
    for name in ("answers.db", "rows.jsonl", "weights/config.json", "template.jinja", "unused.py", "rules/exact.py"):
        project.write(name, "")
    project.write("mine.py", GRADER)
    harbor_task(project, "greet", "def test_it(): pass")
    engine = {"model_name": "weights", "launch": True, "engine_args": ["--chat-template=template.jinja"]}
    datasets = [{"jsonl_fpath": "rows.jsonl"}, {"jsonl_fpath": "tasks"}]
    config = mesh(
        {"sglang_model": engine},
        {"mine": {"entrypoint": "mine.py", "answers": "answers.db", "salt": "${oc.env:SALT,1}"}},
        {"datasets": datasets},
        sandbox=sandbox_block(),
        terminal={"resources_servers": {"terminal_bench": {"sandbox_server": "sandbox"}}},
        trainer=trainer(),
        output_dir="run",
    )
    services = compose(config)["services"]
    whole = services.pop("mesh_config")
    found = {name: {os.path.relpath(path) for path in binds(service)} for name, service in services.items()}
    assert found == {
        "head_server": set(),
        "model": {"weights"},
        "model_engine_0": {"weights", "template.jinja"},
        "env": {"mine.py", "rules/exact.py", "answers.db"},
        "agent": set(),
        "sandbox": {"run/sandbox"},
        "terminal": {"tasks"},
        "trainer": {"rows.jsonl", "tasks", "weights", "run"},
    }

    def having(variable):
        return {name for name, service in services.items() if variable in service["environment"]}

    assert not any("secrets" in service for service in services.values())
    assert {"OPENAI_API_KEY", "SALT"} <= set(whole["environment"])
    assert having("OPENAI_API_KEY") == having("SALT") == set()
    assert having("HF_TOKEN") == {"model", "model_engine_0", "trainer"}
    assert having("WANDB_API_KEY") == {"trainer"}
    assert named_volumes(services["model_engine_0"]) == {"models", "model_weights"}
    assert named_volumes(services["env"]) == {"env_brief", "token"}

    shared = compose(config, "+trainer.weight_sync=folder")["services"]
    run = str(project.folder / "run")
    read_only = {name: binds(service)[run] for name, service in shared.items() if run in binds(service)}
    assert read_only == {"model": True, "model_engine_0": True, "trainer": False}


def test_a_model_in_the_hubs_cache_comes_with_its_linked_files(project, compose):
    blob = project.write("hub/blobs/1", "{}")
    project.write("hub/blobs/of_another_revision", "{}")
    (project.folder / "hub/snapshots/a").mkdir(parents=True)
    (project.folder / "hub/snapshots/a/config.json").symlink_to("../../blobs/1")
    service = compose(mesh({"transformers_model": {"model_name": "hub/snapshots/a"}}))["services"]["model"]
    assert set(binds(service)) == {str(project.folder / "hub/snapshots/a"), str(blob)}


def test_a_brief_holds_no_other_servers_secret(project, compose, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-of-model")
    project.write("env.yaml", {"judge": {"api_key": "secret-of-judge"}, "env": {"token": "secret-of-env"}})
    judge = {"responses_api_models": {"openai_model": {"model_name": "j"}}}
    far = {"agent_servers": {"x": {"url": "http://user:secret-of-far@far"}}}
    config = mesh({"openai_model": {"model_name": "m"}}, {"x": {"url": "http://env"}}, judge=judge, far=far)
    inside = config_inside(compose(config)["services"])
    briefs = {key: Brief.of(inside, key).model_dump_json() for key in ("model", "judge", "agent")}
    found = {key: set(re.findall(r"secret-of-(\w+)", brief)) for key, brief in briefs.items()}
    assert found == {"model": {"model"}, "judge": {"judge"}, "agent": {"env"}}
    told = Brief.model_validate_json(briefs["judge"]).to_config()
    assert told.servers["judge"].valid == inside.servers["judge"].valid
    assert told.scrub("secret-of-judge") == "***"


def test_a_container_that_lacks_a_file_says_how_to_get_it(project, compose):
    rows = project.write("rows.jsonl", [])
    project.write("weights/config.json", "{}")
    config = mesh({"transformers_model": {"model_name": "weights"}}, trainer=trainer(train_fpath="rows.jsonl"))
    brief = Brief.of(config_inside(compose(config)["services"]), "trainer")
    rows.unlink()
    with pytest.raises(UsageError, match=r"needs \S+rows.jsonl, which this container lacks; run ng_compose again"):
        brief.to_config()


@pytest.mark.parametrize(
    ("engine", "weight_sync", "also"), [("vllm_model", "auto", []), ("sglang_model", "broadcast", ["trainer"])]
)
def test_engines_listen_on_an_internal_network_that_only_their_callers_share(compose, engine, weight_sync, also):
    judge = {"responses_api_models": {engine: ENGINE}}
    file = compose(mesh({engine: ENGINE}, judge=judge, trainer=trainer(weight_sync=weight_sync)))
    members = {}
    for name, service in file["services"].items():
        for network in service.get("networks", ["default"]):
            members.setdefault(network, []).append(name)
    assert not any("engine" in name for name in members.pop("default"))
    assert members == {
        "model_engines": ["model", *also, "model_engine_0"],
        "model_downloads": ["model_engine_0"],
        "judge_engines": ["judge", "judge_engine_0"],
        "judge_downloads": ["judge_engine_0"],
    }
    assert file["networks"]["model_engines"]["internal"]
    service = file["services"]["model_engine_0"]
    [alias] = service["networks"]["model_engines"]["aliases"]
    assert f" --host {alias} --port 30000" in " ".join(service["entrypoint"])
    assert "--worker-extension-cls" not in service["entrypoint"]


def test_the_servers_that_a_worker_brings_along_get_services(compose):
    services = compose({"worker": {"agent_servers": {"rollout_worker": {"type": "mock", "model_server": None}}}})[
        "services"
    ]
    inside = config_inside(services).servers["worker_resources"].valid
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
    assert command.endswith("--log-level $$x")
    assert "A=1" in services["model_engine_0"]["environment"]
    model = config_inside(services).servers["model"].valid
    assert (model.launch, model.base_url) == (False, ["http://model_engine_0:30000"])
    assert services["model"]["build"]["target"] == "slim"


def test_a_placement_means_the_same_in_containers(project, compose):
    project.write("weights/config.json", "{}")
    arguments = ("+policy_model.tp_size=2", "+model_name=weights")
    services = compose({"config_paths": ["configs/train_qwen_8gpu.yaml"]}, *arguments)["services"]
    engines = ["policy_model_engine_0", "policy_model_engine_1"]
    assert [name for name in services if "deploy" in services[name]] == ["trainer", *engines]
    assert reserved(services) == {"trainer": [*"0123"], engines[0]: [*"45"], engines[1]: [*"67"]}
    assert "CUDA_VISIBLE_DEVICES" not in str(services)
    inside = config_inside(services)
    assert inside.servers["policy_model"].valid.base_url == [f"http://{name}:30000" for name in engines]
    assert {key: placed.slots for key, placed in inside.placement.servers.items()} == {"trainer": [(0, (0, 1, 2, 3))]}
    assert inside.servers["trainer"].valid.ranks == 4
    told = Brief.model_validate_json(Brief.of(inside, "trainer").model_dump_json()).to_config()
    assert (told.placement, told.servers["trainer"].valid.ranks) == (inside.placement, 4)


def test_a_placed_server_has_only_its_own_gpus_and_numbers_them_from_0(compose):
    services = compose(PLACED, "+compose.gpus=true")["services"]
    assert reserved(services) == {"model": ["2", "5"], "trainer": ["6", "7"]}
    inside = config_inside(compose(PLACED, "+judge.device=cpu")["services"])
    told = {key: Brief.of(inside, key).placement.servers[key].slots for key in ("model", "trainer")}
    assert told == {"model": [(0, (0,)), (0, (1,))], "trainer": [(0, (0, 1))]}


@pytest.mark.parametrize(
    ("fields", "gpus", "expected", "variable"),
    [
        ({}, "true", ["all"], None),
        ({"engines": 2}, "true", [["0"], ["1"]], None),
        ({"engine_env": {"CUDA_VISIBLE_DEVICES": "GPU-a,3"}}, "true", [["GPU-a", "3"]], None),
        ({"engine_env": {"CUDA_VISIBLE_DEVICES": ""}}, "true", [], ""),
        ({"engine_env": {"CUDA_VISIBLE_DEVICES": "3"}}, "false", [], "3"),
    ],
)
def test_an_engines_gpus_without_a_placement(compose, fields, gpus, expected, variable):
    services = compose(mesh({"sglang_model": ENGINE | fields}), f"+compose.gpus={gpus}")["services"]
    assert list(reserved(services).values()) == expected
    variables = dict(entry.partition("=")[::2] for entry in services["model_engine_0"]["environment"])
    assert variables.get("CUDA_VISIBLE_DEVICES") == variable


@pytest.mark.docker
def test_compose_reads_the_reservations(project, compose):
    require_compose_2()
    compose(PLACED)
    read = yaml.safe_load(run(find_compose(), "--profile=train", "config", env=project.env))["services"]
    assert reserved(read) == {"model": ["2", "5"], "trainer": ["6", "7"]}


def test_all_that_need_torch_share_the_full_image(compose):
    services = compose({"config_paths": ["configs/train_cartpole.yaml"]})["services"]
    builds = [service["build"] for service in services.values() if "gymnasium" in str(service["build"])]
    assert {(build["target"], build["args"][1]) for build in builds} == {("full", "EXTRAS=")}


def test_a_robots_model_has_torch_and_keeps_its_downloads(compose):
    policy = compose({"config_paths": ["configs/train_pi0_small.yaml"]})["services"]["policy_model"]
    assert policy["build"]["target"] == "full"
    assert "models:/models" in policy["volumes"] and "HF_TOKEN" in policy["environment"]


def test_megatron_reserves_gpus_without_being_asked(compose):
    services = compose(mesh(trainer=trainer(backend="megatron"), **TOKENS))["services"]
    assert ["deploy" in services[name] for name in ("trainer", "model")] == [True, False]


def test_the_builds_ask_for_what_the_dockerfile_has(compose):
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    for name, service in compose({"config_paths": ["configs/terminal.yaml"]})["services"].items():
        base, extras = service["build"]["args"][:2]
        assert service["build"]["context"] == str(REPOSITORY)
        assert f"ARG {base.replace('${NG_BASE_IMAGE:-', '').rstrip('}')}\n" in dockerfile
        assert f" AS {service['build']['target']}\n" in dockerfile
        assert ("docker" in extras) == (name == "sandbox")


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
        (mesh(resources={"google_search": {}}), "+env.documents=.", "and with it env.yaml"),
        (mesh(trainer=trainer(), **TOKENS), "+output_dir=..", "and with it env.yaml"),
        (mesh(), "+compose.gpu=true", "did you mean 'gpus'"),
        (mesh(), "+output_dir=mesh.yaml/out", "can't write"),
        (mesh(), "+cluster={n_nodes:2,n_gpus_per_node:0,component_placement:{env:1}}", "Compose runs on one"),
        (mesh(), "+cluster.node_groups=[{label:a,node_ranks:0,env_configs:[{node_ranks:0}]}]", "env_configs do not"),
        (mesh(), "+head_server.port=65535", "no port is left"),
    ],
)
def test_refusals(project, compose, config, argument, message):
    assert message in compose(config, "+log_level=debug", argument, status=2)
    assert not (project.folder / "compose.yaml").exists()


def test_an_environment_with_mcp_servers_gets_that_extra(compose):
    config = mesh(resources={"library_judge_math": {"mcp_servers": {"mine": {"command": "serve"}}}})
    assert "EXTRAS=math,mcp" in compose(config)["services"]["env"]["build"]["args"]
