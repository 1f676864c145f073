"""What decides a server's results, so that a resumed run can't mix two different experiments."""

import hashlib
from pathlib import Path

from pydantic_core import to_jsonable_python

from ng_core.config.load import MeshConfig
from ng_core.config.schema import File, Operational, ServerConfig
from ng_core.config.secrets import is_secret_name
from ng_core.config.servers import ServerSpec
from ng_core.config.tree import leaves
from ng_core.jsontext import Json, dumps
from ng_core.scrubbing import MASK


def server_fingerprint(spec: ServerSpec, config: MeshConfig) -> Json:
    """Fields at their default and our own source stay out, so that a run resumes after an upgrade."""
    fingerprint: Json = {"implementation": spec.source.name if spec.source else spec.implementation}
    if spec.source and spec.source.file:
        fingerprint["entrypoint (SHA-256)"] = _digest(Path(spec.source.file).read_bytes())
    public = config.public[spec.key][spec.kind][spec.implementation]
    declared = spec.config_type.model_fields
    for name, value in spec.valid.model_dump(exclude_defaults=True).items():
        info = declared.get(name)
        inherited = name in ServerConfig.model_fields and name not in spec.config_type.own_fields()
        if inherited or (info and Operational in info.metadata):
            continue
        shown = public.get(spec.written_as.get(name, name))
        if spec.unread and not is_secret_name(name):
            # Masked only for want of its type, so it must still count.
            fingerprint[f"{name} (SHA-256)"] = _digest(repr(value).encode())
            continue
        if isinstance(named := getattr(spec.valid, name, None), File):
            file, member = type(named)(spec.found_paths[name,]).parts()
            digest = _digest(Path(file).read_bytes() if Path(file).is_file() else b"")
            fingerprint[name] = (member and f"{member} in ") + f"a file with the SHA-256 {digest}"
            continue
        if shown == MASK:
            continue
        has_secret = any(MASK in leaf for _, leaf in leaves(shown) if isinstance(leaf, str))
        fingerprint[name] = shown if has_secret else to_jsonable_python(_ordered(value), fallback=repr)
    return fingerprint


def changes(old: Json, new: Json) -> list[str]:
    """How two flat fingerprints differ, in words."""

    def shown(fingerprint: Json, name: str) -> str:
        return dumps(fingerprint[name]).decode()[:120] if name in fingerprint else "unset"

    changed = (name for name in old | new if old.get(name, ...) != new.get(name, ...))
    return [f"{name} was {shown(old, name)} and is now {shown(new, name)}" for name in changed]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _ordered(value: object) -> object:
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value
