"""Which of the user's files and texts hold a secret, and their code without it."""

import ast
import contextlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ng_core.config.layers import ENV_FILE
from ng_core.scrubbing import secrets_in_urls
from ng_core.secret_names import is_secret_name

REMOVED = b"***SECRET REMOVED***"
# A shorter one is as likely a placeholder, such as `test`, that code and data use as a word.
MIN_SECRET_CHARS = 8
_MAX_DOTENV_BYTES = 2**20
_KEY_FORMAT = re.compile(
    r"(?<![A-Za-z0-9])(?:sk-(?=[\w-]{0,200}\d)[\w-]{16,400}|(?:hf|gsk|gh[pousr])_[A-Za-z0-9]{30,400}|github_pat_\w{30,400}"
    r"|(?:tvly|nvapi|xai|xox[abp])-[\w-]{24,400}|AKIA[A-Z0-9]{16}|AIza[\w-]{35})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]{40,16000}-----END [A-Z ]{0,20}PRIVATE KEY-----",
    re.ASCII,
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([A-Za-z][\w.-]{0,63})["']? ?[=:] ?["']?(?:Bearer )?([^\s"',;]{1,400})""")
# A variable's name, a header's media type and a file's name say where a secret is, and are none.
_NO_SECRET = re.compile(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+|(application|text)/[\w.+-]+|[\w./~-]+\.[a-z]{2,5}|.*[{}<>*].*")
_SECRET_FILE = re.compile(
    r"\.env.*|.*\.(env|pem|key|p12|pfx|jks|kdbx)|\.(netrc|pgpass|pypirc|npmrc|git-credentials|ssh|aws|gnupg)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|(keys?|auth|cookies?)(\.\w+)?",
    re.IGNORECASE,
)


def is_env_file(path: Path) -> bool:
    return path.name in (ENV_FILE, ".env") or path.name.startswith(".env.")


def is_secret_file(path: Path) -> bool:
    """It goes by the name. Python files are code, whose secrets are removed one by one."""
    if path.suffix == ".py":
        return False
    return is_env_file(path) or bool(_SECRET_FILE.fullmatch(path.name)) or is_secret_name(path.stem, variable=True)


def looks_like_a_key(text: str) -> bool:
    """This is asked of a value whose name says secret, because a game's `secret` or `password` is a plain word."""
    is_random = len(text) >= 2 * MIN_SECRET_CHARS or (len(text) >= MIN_SECRET_CHARS and any(map(str.isdigit, text)))
    return is_random and len(text.split()) == 1 and not _NO_SECRET.fullmatch(text)


def keys_in(text: str) -> set[str]:
    """Return what has the form of a provider's key, or of a password in a URL."""
    return {*_KEY_FORMAT.findall(text), *filter(looks_like_a_key, secrets_in_urls(text))}


def without(secrets: Iterable[str], contents: bytes) -> bytes:
    """A short secret is removed only where it fills a pair of quotes."""
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = re.escape(secret.encode(errors="replace"))
        if len(secret) < MIN_SECRET_CHARS:
            pattern = rb"(?<=[\"'])" + pattern + rb"(?=[\"'])"
        contents = re.sub(pattern, REMOVED, contents)
    return contents


class Redactor:
    """It knows the secrets of the config, of this process's environment, and of `.env` files in the given folders."""

    def __init__(self, config_secrets: Iterable[str], folders: Iterable[Path]) -> None:
        self._config_secrets = set(config_secrets)
        variables = [*os.environ.items(), *(pair for folder in folders for pair in _dotenv_in(folder))]
        ambient = {value for name, value in variables if is_secret_name(name, variable=True)}
        self.known = {
            secret
            for secret in self._config_secrets | set(filter(looks_like_a_key, ambient))
            # Every header and every variable of an MCP server counts among the config's secrets.
            if len(secret) >= MIN_SECRET_CHARS and not secret.startswith("application/") and not _is_path(secret)
        }

    def is_in(self, file: Path) -> bool:
        """Whether a known secret stands in the file, which may be large."""
        if not self.known or not file.stat().st_size:
            return False
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return any(contents.find(os.fsencode(secret)) >= 0 for secret in self.known)

    def secrets_in(self, contents: bytes, name: Path) -> set[str]:
        """Return the known secrets, and others that a source or text file shows to be such."""
        text = contents.decode(errors="replace")
        pairs = list(_named_literals(contents)) if name.suffix == ".py" else _ASSIGNMENT.findall(text)
        holds_only_secrets = is_secret_name(name.stem, variable=True)
        named = {value for key, value in pairs if holds_only_secrets or is_secret_name(key, variable=True)}
        return self.known | keys_in(text) | set(filter(looks_like_a_key, named)) | (named & self._config_secrets)

    def cleaned_pickle(self, data: bytes, named_secrets: Iterable[str]) -> bytes:
        """A pickle states each text's length, so a secret is overwritten in place."""
        # A text's length stands just before it, and may read as a letter.
        text = re.sub(r"\x8c.|X.{2}\0\0", " ", data.decode("latin-1"), flags=re.DOTALL)
        secrets = self.known | set(_KEY_FORMAT.findall(text)) | set(named_secrets)
        secrets |= keys_in(re.sub(r"[^ -~]", " ", text))
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) < MIN_SECRET_CHARS:  # Only as a whole text, with the opcode and the length before it.
                start = b"\x8c" + bytes([len(secret.encode(errors="replace"))])
                data = data.replace(start + secret.encode(errors="replace"), start + b"*" * start[1])
                continue
            encoded = secret.encode(errors="replace")
            data = data.replace(encoded, b"*" * len(encoded))
        return data


def _is_path(text: str) -> bool:
    return "/" in text and all(os.path.exists(part) for part in text.split(os.pathsep))


def _dotenv_in(folder: Path) -> list[tuple[str, str]]:
    with contextlib.suppress(OSError):
        if (folder / ".env").is_file():
            with (folder / ".env").open(errors="replace") as file:
                return _ASSIGNMENT.findall(file.read(_MAX_DOTENV_BYTES))
    return []


def _named_literals(source: bytes) -> Iterator[tuple[str, str]]:
    """Yield each text that the code gives a name, as a variable, an argument, a dict's value or a default."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        yield from _ASSIGNMENT.findall(source.decode(errors="replace"))
        return
    for node in nodes:
        for target, value in _pairs_in(node):
            if (name := _name_of(target)) and (text := _text_of(value)):
                yield name, text.removeprefix("Bearer ")


def _pairs_in(node: ast.AST) -> Iterable[tuple[object, object]]:
    match node:
        case ast.Assign(targets=targets, value=value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target=target, value=annotated):
            return [(target, annotated)]
        case ast.keyword(value=value):
            return [(node, value)]
        case ast.Dict(keys=keys, values=values):
            return zip(keys, values, strict=True)
        case ast.arguments(args=arguments, defaults=defaults):
            return zip(reversed(arguments), reversed(defaults), strict=False)
        case ast.Call(func=ast.Attribute(attr="get" | "getenv" | "setdefault"), args=[key, default]):
            return [(key, default)]
    return []


def _name_of(target: object) -> str | None:
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
            return name
        case ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=key):
            return _name_of(key)
    return None


def _text_of(value: object) -> str | None:
    match value:
        case ast.Constant(value=str(text)):
            return text
        case ast.Call(func=ast.Name(id="SecretStr" | "Field"), args=arguments, keywords=keywords):
            given = [*arguments, *(keyword.value for keyword in keywords if keyword.arg == "default")]
            return _text_of(given[0]) if given else None
        case ast.BoolOp(values=[*_, last]):
            return _text_of(last)
    return None
