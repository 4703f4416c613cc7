"""The source files that a user's module is made of, found without running them."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

# Libraries read these in native code, where Python does not see them being opened.
_NATIVE_FORMATS = (".safetensors", ".parquet", ".feather", ".arrow", ".h5", ".hdf5", ".onnx", ".pt", ".sqlite")


def own_files(module: ModuleType) -> dict[str, Path]:
    """By name, the module and all that it imports, apart from other installed packages."""
    name, path = module.__name__, Path(getattr(module, "__file__", None) or "")
    if path.suffix != ".py":
        return {name: path} if path.is_file() else {}
    files, waiting = {name: path}, [name]
    while waiting:
        current = waiting.pop()
        package = current if files[current].name == "__init__.py" else current.rpartition(".")[0]
        for imported in _imports(files[current].read_bytes(), package) - files.keys():
            top = imported.partition(".")[0]
            found = _source_of(imported) if top != "shardfit" else None
            if found and (top == name.partition(".")[0] or not is_installed(found)):
                files[imported] = found
                waiting.append(imported)
    return files


def named_files(sources: Iterable[Path]) -> Iterator[Path]:
    """The files in a native format that these sources name, beside themselves or from the working directory."""
    for source in sources:
        for node in ast.walk(ast.parse(source.read_bytes())) if source.suffix == ".py" else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_NATIVE_FORMATS):
                yield from {source.parent / node.value, Path(node.value).absolute()}


def is_installed(path: Path) -> bool:
    """A package that was installed with `pip install -e` does not count."""
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def _source_of(name: str) -> Path | None:
    top, *below = name.split(".")
    # A module that is running as a script has no spec.
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if spec is None:
        return None
    stems = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    places = [place for stem in stems for place in (stem / "__init__.py", stem.with_suffix(".py"))]
    places = places if below else [Path(spec.origin or "")]
    return next((place for place in places if place.suffix == ".py" and place.is_file()), None)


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
