"""The source files that a user's module is made of, found without running them."""

import ast
import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def own_files(module: ModuleType) -> dict[str, Path]:
    """Find the files of a module and of all that it imports, apart from other installed packages, by name."""
    name = module.__name__
    path = Path(getattr(module, "__file__", None) or "")
    if path.suffix != ".py":
        return {name: path} if path.is_file() else {}
    files = {name: path}
    waiting = [name]
    while waiting:
        current = waiting.pop()
        package = current if files[current].name == "__init__.py" else current.rpartition(".")[0]
        for imported in _imports(files[current].read_bytes(), package) - files.keys():
            top = imported.partition(".")[0]
            found = None if top == "shardfit" else _source_of(imported)
            is_same_package = top == name.partition(".")[0]
            if found and (is_same_package or not is_installed(found)):
                files[imported] = found
                waiting.append(imported)
    return files


def imported_packages(sources: Iterable[Path]) -> set[str]:
    """Find the top-level names that these sources import."""
    names = (name for source in sources if source.suffix == ".py" for name in _imports(source.read_bytes(), ""))
    return {name.partition(".")[0] for name in names}


@lru_cache(maxsize=64)
def parsed(source: bytes) -> ast.Module:
    """Parse source with the garbage collector off. In Python 3.11, a collection may let another thread break in."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return ast.parse(source)
    finally:
        if was_enabled:
            gc.enable()


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python or to an installed package. `pip install -e` does not count."""
    if {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(_STANDARD_LIBRARY):
        return True
    folders = (folder for folder in path.parents if str(folder) in sys.path)
    return any(path.relative_to(folder).parts[0] in _installed_in(folder) for folder in folders)


@lru_cache(maxsize=64)
def _installed_in(folder: Path) -> set[str]:
    """List the packages that pip has put into a folder, as with `pip install --target`."""
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text().splitlines())
    return {line.partition(",")[0].partition("/")[0] for line in lines}


def _source_of(name: str) -> Path | None:
    """Find a module's source file without importing it."""
    top, *below = name.split(".")
    # A module that is running as a script has no spec.
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if spec is None:
        return None
    places = []
    if below:
        for folder in spec.submodule_search_locations or ():
            stem = Path(folder, *below)
            places += [stem / "__init__.py", stem.with_suffix(".py")]
    else:
        places.append(Path(spec.origin or ""))
    return next((place for place in places if place.suffix == ".py" and place.is_file()), None)


@lru_cache(maxsize=1024)
def _imports(source: bytes, package: str) -> frozenset[str]:
    """Find each imported name that may be a module, with the packages above it."""
    names: set[str] = set()
    for node in ast.walk(parsed(source)):
        for name in _named_by(node, package):
            parts = name.split(".")
            if all(parts):
                names.update(".".join(parts[: end + 1]) for end in range(len(parts)))
    return frozenset(names)


def _named_by(node: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute names that an import statement in `package` imports. Any other node has none."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        above = package.rsplit(".", node.level - 1)[0] if node.level else None
        yield from (".".join(filter(None, [above, node.module, alias.name])) for alias in node.names)
