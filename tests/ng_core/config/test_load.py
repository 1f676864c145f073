"""Layers, references and validation."""

import sys

import pytest

from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.load import load_config
from tests.support.project import REPOSITORY, mesh

ENVIRONMENT = """
    from pathlib import Path
    from ng_core import Environment, EnvironmentConfig

    class Config(EnvironmentConfig):
        words: Path

    class Mine(Environment):
        config: Config
        def verify(self, response): return 1
"""

ADDITIONS = ("configs/train.yaml", "configs/multi_task.yaml")


def load(*arguments, files="mesh.yaml"):
    config = load_config([f"+config_paths=[{files}]", *arguments])
    assert not config.errors, messages(config)
    return config


def messages(config):
    return [str(problem) for problem in config.problems]


def errors(*arguments):
    return [str(problem) for problem in load_config(["+config_paths=[mesh.yaml]", *arguments]).errors]


def test_order_is_includes_then_files_then_env_yaml_then_the_command_line(project):
    project.write("sub/base.yaml", {"limit": 1, "seed": 1, "num_repeats": 1, "max_attempts": 1, "max_restarts": 1})
    project.write("sub/a.yaml", {"config_paths": ["base.yaml"], "seed": 2, "num_repeats": 2, "max_attempts": 2})
    project.write("b.yaml", {"config_paths": ["sub/base.yaml"], "num_repeats": 3, "max_attempts": 3})
    project.write("env.yaml", {"max_attempts": 4, "max_restarts": 4})
    settings = load("max_restarts=5", files="sub/a.yaml,b.yaml").settings
    found = (settings.limit, settings.seed, settings.num_repeats, settings.max_attempts, settings.max_restarts)
    assert found == (1, 2, 3, 4, 5)


def test_a_cycle_shows_its_chain(project):
    project.write("mesh.yaml", {"config_paths": ["b.yaml"]})
    project.write("b.yaml", {"config_paths": ["mesh.yaml"]})
    assert errors() == ["error: b.yaml:2: config_paths: includes form a cycle: mesh.yaml -> b.yaml -> mesh.yaml"]


def test_a_missing_file_is_named_with_the_nearest_one(project):
    [message] = messages(load_config(["+config_paths=[configs/quickstrat.yaml]"]))
    assert "did you mean 'configs/quickstart.yaml'" in message


def test_paths_are_found_beside_the_file_then_in_the_working_folder_then_shipped(project):
    project.write("sub/mesh.yaml", {"config_paths": ["configs/dev.yaml"]})
    assert "math_agent" in load(files="sub/mesh.yaml").servers
    project.write("configs/dev.yaml", {"limit": 2})
    assert load(files="sub/mesh.yaml").settings.limit == 2
    project.write("sub/configs/dev.yaml", {"limit": 3})
    assert load(files="sub/mesh.yaml").settings.limit == 3


def test_entrypoints_and_path_fields_are_found_beside_their_file(project):
    project.write("sub/env.py", ENVIRONMENT)
    words = project.write("sub/words.txt", "a")
    project.write("sub/mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py", "words": "words.txt"}}))
    assert load(files="sub/mesh.yaml").servers["env"].launch_fields()["words"] == str(words)


def test_two_entrypoints_each_import_their_own_neighbour(project):
    servers = {}
    for name in ("a", "b"):
        project.write(f"{name}/rules.py", f"{name} = 1")
        project.write(f"{name}/env.py", f"\n    from rules import {name}{ENVIRONMENT}")
        servers[name] = {"resources_servers": {"mine": {"entrypoint": f"{name}/env.py", "words": "w"}}}
    project.write("mesh.yaml", servers)
    assert load().servers.keys() == {"a", "b"}


def test_mappings_merge_and_lists_are_replaced(project):
    project.write("mesh.yaml", mesh(model={"mock_model": {"replies": ["a", "b"], "delay": 2}}))
    project.write(
        "more.yaml", {"config_paths": ["mesh.yaml"], "model": {"models_servers": {"mock_model": {"replies": ["c"]}}}}
    )
    config = load(files="more.yaml")
    assert config.servers["model"].fields == {"replies": ["c"], "delay": 2}
    assert config.problems == []


def test_another_implementation_replaces_the_server_whole(project):
    project.write("mesh.yaml", mesh())
    config = load("+model.responses_api_models.openai_model.model_name=x")
    assert config.public["model"] == {"responses_api_models": {"openai_model": {"model_name": "x"}}}


def test_two_unrelated_files_that_define_one_key_get_a_warning(project):
    project.write("mesh.yaml", mesh(agent={"max_steps": 3}))
    project.write("search.yaml", {"agent": mesh()["agent"]})
    project.write("tweak.yaml", {"agent": {"responses_api_agents": {"simple_agent": {"max_steps": 9}}}})
    [warning] = messages(load(files="mesh.yaml,search.yaml"))
    assert warning.startswith("warning: search.yaml:1: agent: is also defined in mesh.yaml:")
    assert "kept from the first: max_steps." in warning
    assert load(files="mesh.yaml,tweak.yaml").problems == []


def test_the_short_form_in_a_file_before_or_after_the_server(project):
    project.write("mesh.yaml", mesh(agent={"max_steps": 3}))
    project.write("short.yaml", {"agent": {"max_steps": 4, "replicas": 2}})
    for files, steps in (("mesh.yaml,short.yaml", 4), ("short.yaml,mesh.yaml", 3)):
        agent = load(files=files).servers["agent"].config
        assert (agent.max_steps, agent.replicas) == (steps, 2)


def test_short_overrides_and_removal(project):
    project.write("mesh.yaml", mesh(agent={"max_steps": 3}))
    assert load("+agent.max_steps=4").servers["agent"].config.max_steps == 4
    assert load("+agent.agent_servers.simple_agent.max_steps=5").servers["agent"].config.max_steps == 5
    assert load("~agent.max_steps").servers["agent"].config.max_steps == 50
    assert load("+agent.resources_server={name:env}").servers["agent"].references == ["model", "env"]
    assert "agent" not in load("~agent").servers
    assert "is not set" in errors("~agent.nothing")[0]


@pytest.mark.parametrize(
    "reference",
    [
        "model",
        {"name": "model"},
        {"type": "responses_api_models", "name": "model"},
        {"type": "models_servers", "name": "model"},
    ],
)
def test_every_spelling_of_a_reference(project, reference):
    project.write("mesh.yaml", mesh(agent={"model_server": reference}))
    assert load().servers["agent"].config.model_server.name == "model"


def test_interpolation_resolves_after_the_merge(project, monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    project.write(
        "mesh.yaml", mesh({"mock_model": {"model_name": "m-${size}"}}, agent={"max_steps": "${oc.env:STEPS}"})
    )
    servers = load("+size=large").servers
    assert (servers["model"].config.model_name, servers["agent"].config.max_steps) == ("m-large", 7)


def test_every_error_is_reported_at_once_with_its_line_and_the_nearest_name(project):
    project.write(
        "mesh.yaml",
        """
        model:
          responses_api_models:
            openai_model:
              openai_base_url: ${nowhere}
        env:
          resource_servers:
            example_counter: {}
        weather:
          resources_servers:
            example_simple_wether: {}
        agent:
          responses_api_agents:
            simple_agent:
              max_stpes: 3
              model_server: modle
              resources_server: model
        """,
    )
    expected = [
        "mesh.yaml:4: model.openai_base_url: the variable 'nowhere' is not set",
        "mesh.yaml:3: model.model_name: is required",
        "mesh.yaml:6: env: unknown kind 'resource_servers'; did you mean 'resources_servers'?",
        "mesh.yaml:10: weather: unknown implementation 'example_simple_wether'; did you mean 'example_simple_weath",
        "mesh.yaml:14: agent.max_stpes: unknown field; did you mean 'max_steps'?",
        "mesh.yaml:15: agent.model_server: there is no server 'modle'; did you mean 'model'?",
        "mesh.yaml:16: agent.resources_server: 'model' is one of the responses_api_models, not of",
        "command line: limt: is not a setting or a server, and nothing interpolates it; did you mean 'limit'?",
    ]
    found = errors("+limt=5")
    assert [text for text in expected if not any(text in message for message in found)] == []
    assert len(found) == len(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["~agent.model_server"], "agent.model_server: is required"),
        (["+model.model_name=1.10"], "put the value in quotes"),
        (["+model.model_name=${oc.env:NOT_SET_ANYWHERE}"], "NOT_SET_ANYWHERE is not set"),
        (["+model.model_name=${"], "not a valid interpolation"),
        (["+model.model_name=???"], "give it a value"),
        (["+a=${b}", "+b=${a}"], "refers to itself"),
        (["+model.port=9000", "+env.port=9000"], "port 9000 is also used by 'model'"),
        (["+model.port=9000", "+model.replicas=2", "+env.port=9001"], "port 9001"),
        (["+model.port=11000"], "also used by the head server"),
        (["+agent.model_server={type:resources_servers,name:env}"], "must point at one of the responses_api_models"),
        (["+agent.replicas=true"], "must be a number"),
        (["+env.entrypoint=gone.py"], "'gone.py' is not in the working folder"),
        (["+env.python=no/such/python"], "no interpreter"),
        (["+env.url=localhost:80"], "starts with http"),
        (["+extra.simple_agent.max_steps=2"], "unknown kind 'simple_agent'"),
        (["+head_server.prot=1"], "did you mean 'port'?"),
        (["+responses_create_params.temprature=1"], "did you mean 'temperature'?"),
        (["+policy_model_name=x"], "no model block reads it"),
        (["+default_host="], "at least 1 character"),
        (["+policy_api_key:canary"], "'+policy_api_key';"),
        (["+limit=0"], "greater than or equal to 1"),
        (["+actor.training_backend=megatron"], "write `backend: megatron`"),
        (["rllm/backend=tinker"], "write `backend: tinker`"),
        (["+max_config_bytes=10"], "over 10 bytes"),
        (['+config_paths=["~a\\u0000"]'], "is not in the working folder"),
    ],
)
def test_mistakes(project, arguments, message):
    project.write("mesh.yaml", mesh())
    assert message in errors(*arguments)[0]


@pytest.mark.parametrize("twice", ["'${a.N}${a.N}'", "['${a[N]}', '${oc.select:a.N}']", "'${.N}${.N}'"])
@pytest.mark.parametrize("step", [-1, 1])
def test_interpolations_that_double_with_each_line_are_refused(project, twice, step):
    entries = [f"  - {twice.replace('N', str(n + step))}\n" for n in range(1, 50)]
    project.write("mesh.yaml", "a:\n  - x\n" + "".join(entries) + "  - x")
    assert "max_config_bytes" in errors()[0]


def test_a_config_too_deep_to_interpolate_is_refused(project):
    project.write("mesh.yaml", "b: 1\na: " + "{a: " * 198 + "'x${b}'" + "}" * 198)
    assert "nested too deeply" in errors("+max_nesting=200")[0]


def test_a_stray_key_is_a_warning_in_a_file_and_silent_in_env_yaml(project):
    project.write("mesh.yaml", {"note": 1})
    project.write("env.yaml", {"anything": 1, "policy_base_url": "http://127.0.0.1:1", "policy_base_url_2": "spare"})
    assert [message[:27] for message in messages(load())] == ["warning: mesh.yaml:1: note:"]


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("mesh.yaml", "limt", 1),
        ("mesh.yaml", "agents", {"max_steps": 4}),
        ("mesh.yaml", "response_create_params", {"temperature": 0}),
        ("mesh.yaml", "policy_model_name", "gpt-4o"),
        ("env.yaml", "policy_baseurl", "http://127.0.0.1:1"),
    ],
)
def test_a_key_that_was_meant_to_change_the_run_and_would_not_is_refused(project, file, key, value):
    project.write("mesh.yaml", mesh())
    project.write(file, mesh() | {key: value})
    [message] = errors()
    assert f" {key}: " in message


def test_a_broken_entrypoint_is_reported_with_its_line(project):
    project.write("env.py", "x = 1\nimport not_a_module\n")
    project.write("mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py"}}))
    assert "importing env.py:2 failed: ModuleNotFoundError" in errors()[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("words: Path", "url: str", "rename that field of Config"),
        ("config: Config", "config = Config", "with a colon"),
        ("def verify", "def verfy", "no method verify"),
        ("words: Path", "words: type(print)", "Config failed"),
    ],
)
def test_mistakes_in_an_environments_classes(project, old, new, message):
    project.write("env.py", ENVIRONMENT.replace(old, new))
    fields = {"url": "http://127.0.0.1:1"} if "url" in new else {"words": "w"}
    project.write("mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py", **fields}}))
    assert message in errors()[0]


def test_an_environments_own_fields_are_in_its_fingerprint_whatever_their_names(project):
    project.write("env.py", ENVIRONMENT.replace("words: Path", "value: float; answer_token: str"))
    project.write("mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py", "value": 2, "answer_token": "A:"}}))
    config = load()
    assert (
        server_fingerprint(config.servers["env"], config).values.items() >= {"value": 2, "answer_token": "A:"}.items()
    )


def test_the_fields_of_a_class_that_we_can_not_import_are_masked_but_still_count(project):
    def shown(value):
        config = load(f"+env.serp={value}")
        return repr([config.public, server_fingerprint(config.servers["env"], config)])

    project.write("env.py", "import not_a_module")
    project.write("mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py", "python": sys.executable}}))
    assert "canary" not in shown("canary") != shown("other")


def test_a_key_with_nothing_under_it_leaves_its_server_alone(project):
    project.write("mesh.yaml", mesh())
    project.write("more.yaml", "config_paths: [mesh.yaml]\nagent:\n  # max_steps: 3\n")
    assert "agent" in load(files="more.yaml").servers


def test_a_block_in_nemo_gyms_style(project):
    project.write(
        "mesh.yaml",
        """
        math:
          resources_servers:
            math_with_judge:
              entrypoint: app.py
              domain: math
              verified: false
              description: Sums
              value: Better sums
              num_workers: 2
              judge_model_server: {type: responses_api_models, name: ???}
              datasets:
                - {name: train, type: train, jsonl_fpath: t.jsonl, license: MIT, huggingface_identifier: {repo_id: a/b}}
        far:
          resources_servers:
            not_installed_here: {url: "http://127.0.0.1:1", its_own_field: 1}
        """,
    )
    math = load().servers["math"]
    assert (math.source.name, math.config.replicas, math.references) == ("library_judge_math", 2, [])


def test_the_stronger_layer_wins_between_two_spellings_of_a_field(project):
    project.write("mesh.yaml", mesh({"openai_model": {"model_name": "a", "openai_model": "b"}}))
    assert load("+model.model_name=c").servers["model"].config.model_name == "c"


def test_a_short_model_block_takes_policy_variables_then_the_environment(project, monkeypatch):
    def endpoint(*arguments):
        model = load(*arguments).servers["model"].config
        return model.openai_base_url, model.openai_api_key and model.openai_api_key.get_secret_value()

    project.write("mesh.yaml", mesh({"openai_model": {"model_name": "gpt-4o-2024-11-20"}}))
    monkeypatch.setenv("OPENAI_BASE_URL", "http://environment/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "from-environment")
    assert endpoint() == ("http://environment/v1", "from-environment")
    project.write("env.yaml", {"policy_base_url": "http://policy/v1", "policy_api_key": "from-policy"})
    assert endpoint() == ("http://policy/v1", "from-policy")
    assert endpoint("+model.base_url=http://other/v1") == ("http://other/v1", None)
    assert endpoint("~policy_api_key") == ("http://policy/v1", None)
    project.write("env.yaml", {"policy_base_ulr": "http://policy/v1"})
    assert "did you mean 'policy_base_url'" in errors()[0]


SHIPPED = {*REPOSITORY.glob("configs/**/*.yaml"), *REPOSITORY.glob("*_servers/*/configs/*.yaml")}
# It needs NeMo Gym, and `make test-catalogues` trains with it.
SHIPPED.remove(REPOSITORY / "configs/train_catalogues.yaml")


@pytest.mark.parametrize("file", [str(path.relative_to(REPOSITORY)) for path in sorted(SHIPPED)])
def test_every_shipped_config_is_valid_from_any_folder(project, file):
    project.write(
        "env.yaml", {"policy_model_name": "m", "judge_model_name": "j", "policy_base_url": "http://127.0.0.1:1"}
    )
    data = [f"+train_fpath={project.prompts(1)}"] if file.endswith(("/train_sft.yaml", "/train_dpo.yaml")) else []
    config = load(*data, files=f"configs/{'dev' if file in ADDITIONS else 'base/models/policy'}.yaml,{file}")
    for spec in config.servers.values():
        assert all((REPOSITORY / entry["jsonl_fpath"]).exists() for entry in spec.launch_fields().get("datasets", ()))


def test_the_fingerprint_holds_what_changes_results_and_nothing_else(project):
    def fingerprint(*arguments):
        config = load("+policy_api_key=first-key", *arguments)
        return [server_fingerprint(spec, config) for spec in config.servers.values()]

    project.write("mesh.yaml", mesh({"openai_model": {"model_name": "m"}}))
    operational = ["port=9000", "replicas=2", "timeout=5", "max_retries=0", "max_concurrent=1", "requests_per_minute=1"]
    same = [*(f"+model.{field}" for field in operational), "+model.prices={input:1,output:1}", "+agent.max_steps=50"]
    assert fingerprint(*same, "+policy_api_key=second-key") == fingerprint()
    for change in ("+model.model_name=n", "+agent.max_steps=2", "+model.extra_body.top_k=5"):
        assert fingerprint(change) != fingerprint()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (
            "+policy_model.max_cache_tokens=0",
            "max_cache_tokens: should be greater than or equal to 1, or should be 'auto'",
        ),
        ("+trainer.compile=maybe", "trainer.compile: should be a valid boolean, or should be 'auto'"),
    ],
)
def test_a_value_that_fits_no_alternative_is_one_error(project, argument, message):
    [error] = load_config(["+config_paths=[configs/train_gpu.yaml]", argument]).errors
    assert str(error).endswith(message)
