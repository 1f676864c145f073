"""Turn NeMo Gym's blocks into ours, and refuse by name those that ask for what Rollmesh can't run."""

from pathlib import Path

from ng_core.config.implementations import NEMO_GYM_SERVER, built_ins
from ng_core.config.kinds import KIND_NAMES, RENAMED
from ng_core.config.nemo_gym.package import SETTING, Package
from ng_core.config.paths import find_path
from ng_core.config.tree import KeyPath, Node, Origin, Problem, leaves, server_of

PLAYED_AGENTS = ("simple_agent", "gymnasium_agent", "tool_simulation_agent")
ENVIRONMENT_SERVERS = "environment_servers"
_DATASET_FIELDS = ("jsonl_fpath", "input_jsonl_fpath", "train_fpath", "validation_fpath")
# Keys of NeMo Gym's config language, and of its datasets, that change what runs.
_UNSUPPORTED_KEYS = {
    "_inherit_from": "write the block out",
    "_copy": "write the block out",
    "_delete_key": "write the block out",
    "prompt_config": "give rows that have their prompts, or use `prompt_template`",
}


def adapt(tree: Node, package: Package, problems: list[Problem]) -> Node:
    blocks = {}
    for key, block in tree.members.items():
        if refusal := _refusal(block, package):
            problems.append(Problem(block.origin, (key,), refusal))
        elif ENVIRONMENT_SERVERS not in block.members:
            blocks[key] = _with_datasets_found(_with_server_named(block, package), (key,), package)
    blocks[SETTING] = Node(str(package.python), tree.origin_at((SETTING,)))
    return Node(blocks, tree.origin)


def _refusal(block: Node, package: Package) -> str | None:
    # A `legacy_agent` only hands each row on to its agent, which our collector calls directly.
    if others := block.members.get(ENVIRONMENT_SERVERS, Node({}, block.origin)).members.keys() - {"legacy_agent"}:
        return f"Rollmesh does not play NeMo Gym's environment server '{min(others)}'"
    if (server := server_of(block)) and _is_theirs(*server, package):
        kind, name, _ = server
        if kind == "responses_api_agents" and name not in PLAYED_AGENTS:
            return f"Rollmesh does not play NeMo Gym's agent '{name}', only {', '.join(PLAYED_AGENTS)}"
        if kind == "responses_api_models" and name not in built_ins("responses_api_models"):
            return f"Rollmesh does not run NeMo Gym's model server '{name}'; define this key in a later file"
    for path, value in leaves(block.plain()):
        if path and path[-1] in _UNSUPPORTED_KEYS and value is not None:
            return f"Rollmesh does not read NeMo Gym's `{path[-1]}`; {_UNSUPPORTED_KEYS[str(path[-1])]}"
    return None


def _is_theirs(kind: str, name: str, fields: Node, package: Package) -> bool:
    """Whether the block means NeMo Gym's code. In the user's own file it does only where nothing else fits."""
    if fields.members.get("url", Node(None, fields.origin)).value:
        return False
    entrypoint = fields.members.get("entrypoint", Node("app.py", fields.origin))
    if package.holds(entrypoint.origin.file):
        return True
    if entrypoint.value != "app.py":
        return False
    if package.holds(fields.origin.file):
        return True
    is_ours = RENAMED.get(name, name) in built_ins(KIND_NAMES[kind])
    users = find_path("app.py", entrypoint.origin) or find_path(Path(kind, name, "app.py"), entrypoint.origin)
    is_users = users is not None and not package.holds(users)
    return not (is_ours or is_users) and (package.root / kind / name).is_dir()


def _with_server_named(block: Node, package: Package) -> Node:
    server = server_of(block)
    if not (server and server[0] == "resources_servers" and _is_theirs(*server, package)):
        return block
    kind, name, fields = server
    # NeMo Gym writes one process as `num_workers: null`.
    given = {key: node for key, node in fields.members.items() if (key, node.value) != ("num_workers", None)}
    named = Node({NEMO_GYM_SERVER: Node(name, fields.origin)} | given, fields.origin)
    return Node(block.members | {kind: Node({name: named}, block.members[kind].origin)}, block.origin)


def _with_datasets_found(node: Node, path: KeyPath, package: Package) -> Node:
    if isinstance(node.value, dict):
        members = node.members.items()
        return Node({key: _with_datasets_found(member, (*path, key), package) for key, member in members}, node.origin)
    if isinstance(node.value, list):
        kept = [member for member in node.value if not _is_absent_validation(member, package)]
        return Node([_with_datasets_found(member, path, package) for member in kept], node.origin)
    if path[-1] in _DATASET_FIELDS and isinstance(node.value, str):
        found = package.find(node.value, node.origin)
        return Node(str(found), node.origin) if package.holds(found) else node
    return node


def _is_absent_validation(entry: Node, package: Package) -> bool:
    """Its files list datasets that must be downloaded first. Without one, a collection takes the example rows."""
    if not (package.holds(entry.origin.file) and entry.members.keys() >= {"type", "jsonl_fpath"}):
        return False
    name = str(entry.members["jsonl_fpath"].value)
    is_absent = "${" not in name and package.find(name, Origin(entry.origin.file)) is None
    return entry.members["type"].value == "validation" and is_absent
