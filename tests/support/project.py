"""Run the real commands in a user's folder."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import yaml

REPOSITORY = Path(__file__).resolve().parents[2]
CALL_WEATHER = {"tool_calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}]}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


def mesh(model=None, resources=None, agent=None, **more):
    """A three-server config. `model` and `resources` map an implementation to its fields."""
    references = {"model_server": "model", "resources_server": "env"}
    return {
        "model": {"responses_api_models": model or {"mock_model": {"replies": [CALL_WEATHER, "Cold."]}}},
        "env": {"resources_servers": resources or {"example_simple_weather": {}}},
        "agent": {"responses_api_agents": {"simple_agent": references | (agent or {})}},
        **more,
    }


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def request(url, body=None, headers=None, timeout=60, method=None, sock=None):
    parts = urlsplit(url)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=timeout)) as connection:
        connection.sock = sock
        path = url.partition(parts.netloc)[2]
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read().decode(errors="surrogatepass"))


def gauge(url, name):
    return float(re.search(rf"^ng_{name} (\S+)$", request(f"{url}/metrics").text, re.MULTILINE)[1])


class Command:
    def __init__(self, argv, folder, env, log):
        self._logs = [log.with_suffix(".out"), log.with_suffix(".err")]
        with self._logs[0].open("wb") as out, self._logs[1].open("wb") as err:
            self.process = subprocess.Popen(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    @property
    def stdout(self):
        return self._logs[0].read_text()

    @property
    def stderr(self):
        return self._logs[1].read_text()

    @property
    def output(self):
        return self.stdout + self.stderr

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ends_with(self, status, seconds=240):
        assert self.process.wait(seconds) == status, self.output
        # A server's log may hold the traceback of a user's bug, but it is prefixed.
        assert not re.search(r"^Traceback", self.output, re.MULTILINE), self.output
        return self

    def ready(self):
        wait_for(lambda: "Ready." in self.stdout or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.output
        return self

    @property
    def head(self):
        return re.search(r"head server is at (\S+);", self.stdout)[1]

    def instance(self, key, replica=0, headers=None):
        listed = request(f"{self.head}/server_instances", headers=headers).json
        return [instance for instance in listed if instance["process_name"] == key][replica]

    def url(self, key):
        return self.instance(key)["url"]


class Project:
    HIDDEN_VARIABLES = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "NG_MESH_TOKEN", "PYTHONPATH")
    HIDDEN_VARIABLES += ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "TINKER_API_KEY", "TINKER_BASE_URL")

    def __init__(self, folder, bin_folder=None):
        self.folder = folder
        self.bin = bin_folder or Path(sys.executable).parent
        self.env = {name: value for name, value in os.environ.items() if name not in self.HIDDEN_VARIABLES}
        self.env["XDG_CONFIG_HOME"] = str(folder / "user_config")
        # Tests run side by side, and torch's threads spin when they share a core.
        self.env["OMP_NUM_THREADS"] = "1"
        self._commands = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            command.process.kill()
            command.process.wait()

    def write(self, name, content):
        """Text, YAML from a dict, or JSONL from a list."""
        if isinstance(content, dict):
            content = yaml.safe_dump(content, sort_keys=False)
        elif isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        else:
            content = textwrap.dedent(content).lstrip("\n")
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
        return path

    def prompts(self, count, **columns):
        return self.write("in.jsonl", [{"prompt": f"task {n}", "n": n, **columns} for n in range(count)])

    def start(self, program, *arguments):
        log = self.folder / f"command_{len(self._commands)}"
        self._commands.append(Command([self.bin / program, *arguments], self.folder, self.env, log))
        return self._commands[-1]

    def run(self, program, *arguments, status=0):
        return self.start(program, *arguments).ends_with(status)

    def start_mesh(self, config, *arguments):
        self.write("mesh.yaml", config)
        return self.start("ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0", *arguments).ready()

    def start_collector(self, *arguments, via=None):
        """Collect in.jsonl into out.jsonl, `via` a running mesh or else on mesh.yaml."""
        where = f"+head_server.url={via.head}" if via else "+config_paths=[mesh.yaml]"
        files = ("+input_jsonl_fpath=in.jsonl", "+output_jsonl_fpath=out.jsonl")
        return self.start("ng_collect_rollouts", where, *files, *arguments)

    def collect(self, *arguments, via=None, status=0):
        return self.start_collector(*arguments, via=via).ends_with(status)

    def lines_so_far(self, name="out.jsonl"):
        path = self.folder / name
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def records(self, name="out.jsonl"):
        records = [json.loads(line) for line in (self.folder / name).read_bytes().splitlines()]
        return sorted(records, key=lambda record: (record["_ng_task_index"], record["_ng_rollout_index"]))

    def failures(self):
        return self.records("out_failures.jsonl")

    def metrics(self):
        return json.loads((self.folder / "out_metrics.json").read_text())

    def counts(self):
        return tuple(self.metrics()[name] for name in ("expected", "scored", "failed"))

    def assert_each_scored_once(self, tasks, repeats=1, reward=1):
        found = [(r["_ng_task_index"], r["_ng_rollout_index"], r["reward"]) for r in self.records()]
        assert found == [(task, repeat, reward) for task in range(tasks) for repeat in range(repeats)]
        assert self.failures() == []
        assert self.counts() == (tasks * repeats, tasks * repeats, 0)
