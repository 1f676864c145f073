"""Secrets that stand inside other values."""

import pytest

from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.load import load_config
from ng_core.scrubbing import Scrubber
from tests.support.project import mesh

KEY = "canary-0123456789"


def load(project, config):
    project.write("mesh.yaml", config)
    loaded = load_config(["+config_paths=[mesh.yaml]"])
    assert not loaded.errors
    return loaded


def with_mcp(**server):
    return mesh(resources={"example_simple_weather": {"mcp_servers": {"search": server}}})


def with_engine(*engine_args, **fields):
    return mesh({"vllm_model": {"model_name": "m", "launch": True, "engine_args": list(engine_args), **fields}})


def shown_args(config):
    return config.public["env"]["resources_servers"]["example_simple_weather"]["mcp_servers"]["search"]["args"]


@pytest.mark.parametrize(
    ("args", "shown"),
    [
        (["--api-key", KEY, "/data"], ["--api-key", "***", "/data"]),
        (["--token", f"-{KEY}", "-v"], ["--token", "***", "-v"]),
        (["--key", KEY, "--password", 123], ["--key", "***", "--password", "***"]),
        ([f"--hfToken={KEY}; too"], ["--hfToken=***"]),
        (["-e", f"BRAVE_API_KEY={KEY}", "image"], ["-e", "BRAVE_API_KEY=***", "image"]),
        (["--header", f"Authorization: Bearer {KEY}"], ["--header", "Authorization: Bearer ***"]),
        ([f"--header=X-Api-Key:{KEY}"], ["--header=X-Api-Key:***"]),
        (["--config", f'{{"apiKey": "{KEY}", "n": 3}}'], ["--config", '{"apiKey": "***", "n": 3}']),
        (["-c", f"serve --secret '{KEY}' --port 1"], ["-c", "serve --secret '***' --port 1"]),
        ([f"host=db password={KEY} user=me"], ["host=db password=*** user=me"]),
        ([f"https://host/mcp?tavilyApiKey={KEY}&depth=2"], ["https://host/mcp?tavilyApiKey=***&depth=2"]),
        ([f"https://{KEY}-abc@host/repo"], ["https://***@host/repo"]),
        ([f"https://{KEY}@host/r.git"], ["https://***@host/r.git"]),
        (["--user", f"me:{KEY}", "-u", "me:hunter2"], ["--user", "***", "-u", "***"]),
        ([f"--proxy-user=me:{KEY}", "-u", f"{KEY}:"], ["--proxy-user=***", "-u", "***"]),
        (["-c", f"curl -u 'me:{KEY}' host"], ["-c", "curl -u '***' host"]),
        ([f"GITHUB_PAT={KEY}", "--gitlab-pat", KEY], ["GITHUB_PAT=***", "--gitlab-pat", "***"]),
        ([f"DB_PW={KEY}", f"NPM_AUTH={KEY}", f"APP_JWT={KEY}"], ["DB_PW=***", "NPM_AUTH=***", "APP_JWT=***"]),
        ([f"https://host/api?n=1&code={KEY}%3D=&m=2"], ["https://host/api?n=1&code=***&m=2"]),
    ],
)
def test_a_secret_in_a_command_line_is_masked_and_known_to_the_logs(project, args, shown):
    config = load(project, with_mcp(command="server", args=args))
    assert shown_args(config) == shown
    assert KEY not in config.scrub(f"can't run {args}")
    assert KEY not in repr(server_fingerprint(config.servers["env"], config))


def test_what_only_looks_like_a_secret_stays(project):
    args = ["--max-tokens", 9, "--tokenizer", "Qwen/Qwen3-4B-Base", "--key", "name", "--no-password", "notes.sqlite"]
    args += ["--eos-token", "<|end_of_text|>", "--api-key", "--verbose", "ssh://git@host/repo?answer_key=solution"]
    args += ["--user", "1000:1000", "-u", "node:node", "--user=app:staff", "-u", "server.py", "--user", "somebody-else"]
    args += ["-u", "http://host:80/mcp", "-u", "localhost:8080", "FILE_PAT=tests/**/test_*.py", "PATH=/usr/local/bin"]
    args += ["http://host/?code=404&use_auth=1", "http://host/?code=invalid_request_error", "/?code=import%20base64"]
    config = load(project, with_mcp(command="server", args=args) | {"hint": "Say password: swordfish-and-chips"})
    assert shown_args(config) == args
    assert config.public["hint"] == "Say password: swordfish-and-chips"


def test_an_engines_keys_are_not_dumped(project):
    environment = {"MODELSCOPE_SDK_TOKEN": f"{KEY}-env"}
    project.write("mesh.yaml", with_engine("--api-key", "${plain}", f"{KEY}-2", "--seed", 7, engine_env=environment))
    project.write("env.yaml", {"plain": KEY})
    for explain in ("false", "true"):
        dump = project.run("ng_dump_config", "+config_paths=[mesh.yaml]", f"+explain={explain}").output
        assert "canary" not in dump
        assert "--seed" in dump


@pytest.mark.parametrize("name", ["tavilyApiKey", "subscription-key", "client_secret", "X-Amz-Signature", "password"])
def test_a_url_that_no_config_named_is_masked(name):
    assert Scrubber()(f"http://host/?q=1&{name}=a:b%2F: 401") == f"http://host/?q=1&{name}=***: 401"
    assert Scrubber()(f'"POST /mcp?{name}=ab HTTP/1.1"') == f'"POST /mcp?{name}=*** HTTP/1.1"'


def test_neither_a_runs_records_nor_its_logs_hold_one(project):
    project.write(
        "env.py",
        """
        from ng_core import Environment, EnvironmentConfig

        class Config(EnvironmentConfig):
            args: list[str]

        class Leaky(Environment):
            config: Config

            def verify(self, response):
                raise RuntimeError(f"{self.config.args[1]} is refused")
        """,
    )
    fields = {"entrypoint": "env.py", "args": ["--api-key", KEY, f"http://127.0.0.1:1/?tavilyApiKey={KEY}-url"]}
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["Hi."]}}, {"leaky": fields}))
    project.prompts(1)
    project.collect(status=1)
    assert "*** is refused" in project.failures()[0]["error"]["message"]
    files = [file for file in project.folder.rglob("*") if file.is_file() and file.name != "mesh.yaml"]
    assert [file.name for file in files if b"canary" in file.read_bytes()] == []


def test_a_run_that_stored_its_key_resumes_and_other_changes_still_count(project):
    config = load(project, with_engine("--api-key", "a-newer-key", "--seed", 7))
    fingerprint = server_fingerprint(config.servers["model"], config)

    def changes(seed):
        return fingerprint.changes_from(fingerprint.values | {"engine_args": ["--api-key", KEY, "--seed", seed]})

    assert changes("7") == []
    assert changes("8") == ['engine_args.3 was "8" and is now 7']
