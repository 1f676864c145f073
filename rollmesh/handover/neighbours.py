"""The files that Python code reads from beside itself, as in `Path(__file__).parent / "schema.sql"`."""

import ast
import os
import re
from pathlib import Path

_PLUGIN_IMPORT = re.compile(r"""(?:import_module|__import__)\(\s*f?["'](\w+(?:\.\w+)*\.?)(?:\{|["']\s*\+)""")
_KEEP_THE_PATH = ("Path", "str", "abspath", "realpath", "normpath", "resolve", "absolute")
_JOIN = ("join", "joinpath", "Path")


def neighbours_of(file: Path, source: bytes) -> set[Path]:
    """Return the files and folders that exist among them. No code is run, so a name that is worked out is missed."""
    if b"__file__" not in source:
        return set()
    finder = _Finder(file)
    try:
        finder.visit(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    paths = {Path(os.path.normpath(path)) for path in finder.found}
    return {path for path in paths if os.path.exists(path) and not file.is_relative_to(path)}


def plugins_of(file: Path, source: bytes) -> set[Path]:
    """Return the modules beside it that a call such as `import_module(f"graders.{name}")` may load."""
    prefixes = _PLUGIN_IMPORT.findall(source.decode(errors="replace"))
    return {plugin for prefix in prefixes for plugin in file.parent.glob(prefix.replace(".", "/") + "*.py")}


class _Finder(ast.NodeVisitor):
    def __init__(self, file: Path) -> None:
        self._variables = {"__file__": file}
        self.found: set[Path] = set()

    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(ast.Name(id=name), _, value):
                if assigned := self._path_of(value):
                    self._variables[name] = assigned
        if path := self._path_of(node):
            self.found.add(path)
        else:
            self.generic_visit(node)

    def _path_of(self, node: ast.AST | None) -> Path | None:
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                return self._variables.get(name)
            case ast.Attribute(value=value, attr="parent"):
                return self._joined(value, [], up=1)
            case ast.Subscript(value=ast.Attribute(value=value, attr="parents"), slice=ast.Constant(value=int(level))):
                return self._joined(value, [], up=min(level, 100) + 1)
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return self._joined(left, [right])
            case ast.Call(func=ast.Attribute(value=value, attr=name), args=arguments) if self._path_of(value):
                return self._called(name, [value, *arguments])
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[_, *_] as arguments):
                return self._called(name, arguments)
        return None

    def _called(self, function: str, arguments: list[ast.expr]) -> Path | None:
        first, *rest = arguments
        if function in ("dirname", "with_name"):
            return self._joined(first, rest, up=1)
        return self._joined(first, rest) if function in (*_KEEP_THE_PATH, *_JOIN) else None

    def _joined(self, start: ast.expr, parts: list[ast.expr], up: int = 0) -> Path | None:
        names = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        path = self._path_of(start)
        if path is None or len(names) < len(parts):
            return None
        return Path(os.path.normpath(path.joinpath(*[".."] * up, *names)))
