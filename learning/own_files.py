"""The source files that a user's module is made of, found without running them."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import ModuleType


def own_files(module: ModuleType, folder: str | None) -> dict[str, Path]:
    """By name, the module and all that it imports from its own package or, if it lies in `folder`, from there."""
    name, path = module.__name__, Path(getattr(module, "__file__", None) or "")
    if path.suffix != ".py":
        return {name: path} if path.is_file() else {}
    root = path.parents[name.count(".") + (path.name == "__init__.py")]
    is_in_folder = folder is not None and root.resolve() == Path(folder).resolve()
    files, waiting = {name: path}, [name]
    while waiting:
        current = waiting.pop()
        package = current if files[current].name == "__init__.py" else current.rpartition(".")[0]
        for imported in _imports(files[current].read_bytes(), package):
            stem = root.joinpath(*imported.split("."))
            found = next((each for each in (stem / "__init__.py", stem.with_suffix(".py")) if each.is_file()), None)
            if found and imported not in files and (is_in_folder or imported.split(".")[0] == name.split(".")[0]):
                files[imported] = found
                waiting.append(imported)
    return files


@lru_cache(maxsize=1024)
def _imports(source: bytes, package: str) -> frozenset[str]:
    """Each name that may be a module, with the packages above it."""
    names = (name.split(".") for node in ast.walk(ast.parse(source)) for name in _named_by(node, package))
    return frozenset(".".join(parts[: end + 1]) for parts in names for end in range(len(parts)) if all(parts))


def _named_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        above = package.rsplit(".", node.level - 1)[0] if node.level else None
        yield from (".".join(filter(None, [above, node.module, alias.name])) for alias in node.names)
