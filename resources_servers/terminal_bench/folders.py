"""A Terminal-Bench or a Harbor folder, read into one form."""

import re
import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from ng_core.config.tree import map_leaves
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, describe_invalid
from resources_servers.hosting.sandbox_wire import Kind, Spec, archive, entries_of

Files = dict[str, bytes | Path]
_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_LOG_MOUNT = re.compile(r"\$\{?T_BENCH_TASK_\w*LOGS_PATH")
_T_BENCH = {"TEST_DIR": "/tests", "CONTAINER_LOGS_PATH": "/logs", "CONTAINER_AGENT_LOGS_PATH": "/agent-logs"}
_CLIENT = "${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}"
_COMPOSE = "docker-compose.yaml"


@dataclass(frozen=True)
class Script:
    """Files that are put in a folder of the sandbox, and the command that uses them."""

    files: Files
    command: str
    timeout: float | None
    user: str | None = None
    variables: dict[str, str] = field(default_factory=dict)

    def line(self, command: str | None = None) -> str:
        assignments = shlex.join(f"{name}={value}" for name, value in self.variables.items())
        return f"env {assignments} bash -c {shlex.quote(command or self.command)}"


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    is_harbor: bool
    spec: Spec
    # What its images are built from, or else the files that are put in its working folder.
    context: bytes | None
    tests: Script
    solution: Script
    files: Files = field(default_factory=dict)
    user: str | None = None
    healthcheck: Json | None = None
    tests_in_same_shell: bool = False
    keep_services: bool = True
    # The kinds of change that its tests get in any case.
    trusted: frozenset[Kind] = frozenset()

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def test_script_name(self) -> str:
        return "test.sh" if self.is_harbor else "run-tests.sh"

    @property
    def test_script(self) -> str:
        """With the other shell scripts among the tests, which it may call."""
        scripts = [entry for name, entry in self.tests.files.items() if name.endswith(".sh")]
        contents = (entry if isinstance(entry, bytes) else entry.read_bytes() for entry in scripts if _is_file(entry))
        return b"\n".join(contents).decode(errors="replace")


def read_task(folder: Path) -> TaskFolder:
    try:
        if not folder.is_dir():
            raise ValueError("there is no such folder")
        return _harbor(folder) if (folder / "task.toml").exists() else _terminal_bench(folder)
    except ValidationError as error:
        reason = describe_invalid(error)
    except OSError as error:
        reason = f"{Path(error.filename or '').name}: {error.strerror}"
    except (ValueError, yaml.YAMLError) as error:
        reason = str(error)
    except (LookupError, TypeError, AttributeError) as error:
        reason = f"a part of it is missing or has the wrong shape ({error})"
    raise MeshError("invalid_task", f"the task {folder} can't be used: {reason}", status=422)


def _terminal_bench(folder: Path) -> TaskFolder:
    task = _yaml(folder / "task.yaml")
    if task.get("parser_name", "pytest") != "pytest":
        raise ValueError(f"its parser_name is {task['parser_name']}, and only pytest is supported")
    plain = {"services": {"client": {"build": ".", "command": ["true"]}}}
    compose = _yaml(folder / _COMPOSE) if (folder / _COMPOSE).exists() else plain
    # The agent's service is the one that takes this name.
    named = (key for key, service in compose["services"].items() if service.get("container_name") == _CLIENT)
    main = next(named, "client")
    for service in compose["services"].values():
        service["volumes"] = [volume for volume in service.get("volumes") or () if not _LOG_MOUNT.match(str(volume))]
    known = {f"T_BENCH_{name}": value for name, value in _T_BENCH.items()}
    spec = Spec(name=f"tb__{folder.name}", compose=_filled(compose, known), main=main, examined=True)
    files = entries_of(folder / "tests") | {"run-tests.sh": (folder / "run-tests.sh").read_bytes()}
    tests = Script(
        files, "bash /tests/run-tests.sh", _seconds(task.get("max_test_timeout_sec")), None, {"TEST_DIR": "/tests"}
    )
    script = (folder / "solution.sh").read_bytes() if (folder / "solution.sh").exists() else None
    if script is None and (folder / "solution.yaml").exists():
        script = "\n".join(step["command"] for step in _yaml(folder / "solution.yaml")).encode()
    solution = Script(
        {"solve.sh": script} if script else {}, "bash /solution/solve.sh", _seconds(task.get("max_agent_timeout_sec"))
    )
    options = {
        "tests_in_same_shell": task.get("run_tests_in_same_shell") is True,
        "keep_services": task.get("keep_services", True),
        "trusted": _kinds(task),
    }
    return TaskFolder(folder, False, spec, archive(entries_of(folder)), tests, solution, **options)


def _harbor(folder: Path) -> TaskFolder:
    task, home = tomllib.loads((folder / "task.toml").read_text("utf-8-sig")), folder / "environment"
    environment, verifier, agent = (task.get(name, {}) for name in ("environment", "verifier", "agent"))
    wishes = {"steps": task.get("steps"), "a separate verifier": verifier.get("environment_mode") == "separate"}
    wishes |= {name: environment.get(name) for name in ("gpus", "mcp_servers", "allowed_hosts")}
    if wanted := [name for name, value in wishes.items() if value]:
        raise ValueError(f"it asks for {wanted[0]}, which is not supported")
    compose = _filled(_yaml(home / _COMPOSE), {}) if (home / _COMPOSE).exists() else {"services": {}}
    image, builds = environment.get("docker_image"), (home / "Dockerfile").exists()
    if has_context := bool(builds or compose["services"]):
        main = ({"build": "."} if builds else {"image": image} if image else {}) | {"command": ["true"]}
        compose["services"]["main"] = main | (compose["services"].get("main") or {})
    spec = Spec(
        name=f"tb__{folder.name}",
        image=image,
        compose=compose if has_context else None,
        environment=_variables(environment),
        workdir=environment.get("workdir"),
        cpus=environment.get("cpus"),
        memory_mb=environment.get("memory_mb") or _megabytes(environment.get("memory")),
        disk_mb=environment.get("storage_mb") or _megabytes(environment.get("storage")),
        network=environment.get("allow_internet", True) and environment.get("network_mode") != "no-network",
        build_timeout=environment.get("build_timeout_sec"),
        examined=True,
        hidden=[str(folder.resolve()), str(folder.resolve().parent)],
    )
    (folder / "tests/test.sh").stat()
    user, checker = (None if part.get("user") is None else str(part["user"]) for part in (agent, verifier))
    return TaskFolder(
        folder,
        True,
        spec,
        archive(entries_of(home)) if has_context else None,
        Script(
            entries_of(folder / "tests"),
            "bash /tests/test.sh",
            _seconds(verifier.get("timeout_sec")),
            checker,
            _variables(verifier),
        ),
        Script(
            entries_of(folder / "solution"),
            "bash /solution/solve.sh",
            _seconds(agent.get("timeout_sec")),
            user,
            _variables(task.get("solution", {})),
        ),
        files={} if has_context else entries_of(home),
        user=user,
        healthcheck=environment.get("healthcheck"),
        keep_services=task.get("metadata", {}).get("keep_services", True),
        trusted=_kinds(task.get("metadata", {})),
    )


def _kinds(section: Json) -> frozenset[Kind]:
    given = section.get("trusted_changes", [])
    if not isinstance(given, list) or not all(kind in get_args(Kind) for kind in given):
        raise ValueError(f"its trusted_changes must be a list of some of: {', '.join(get_args(Kind))}")
    return frozenset(given)


def _is_file(entry: bytes | Path) -> bool:
    return isinstance(entry, bytes) or entry.is_file()


def _yaml(path: Path) -> Any:
    return yaml.safe_load(path.read_bytes())


def _filled(tree: Json, known: dict[str, str]) -> Json:
    """Never from this machine's environment, which a task must not read."""

    def value(found: re.Match[str]) -> str:
        return found[1] or known.get(found[2] or found[3]) or found[4] or ""

    return map_leaves(tree, lambda _, leaf: _VARIABLE.sub(value, leaf) if isinstance(leaf, str) else leaf)  # type: ignore[no-any-return]


def _variables(section: Json) -> dict[str, str]:
    given = {name: str(value) for name, value in section.get("env", {}).items()}
    if wanted := [value for value in given.values() if re.fullmatch(r"\$\{\w+\}", value)]:
        raise ValueError(f"it asks for {wanted[0]}, but a task gets none of this machine's variables")
    return given | _filled({name: value for name, value in given.items() if value.startswith("${")}, {})


def _seconds(given: Any) -> float | None:
    return float(given) if given else None


def _megabytes(size: str | None) -> int | None:
    return round(float(size[:-1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[size[-1].upper()]) if size else None
