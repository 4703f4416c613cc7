"""The source files that a user's module is made of, found without running them."""

import ast
import gc
import os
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
    """The files in a native format that these sources name, beside themselves or from the working directory.

    A folder's name and a file's may be written apart, and a pretrained model's folder stands for its weights.
    """
    for source in (each for each in sources if each.suffix == ".py"):
        texts, roots = _texts(source.read_bytes()), {source.parent, Path.cwd()}
        names = [each for each in texts if each.endswith(_NATIVE_FORMATS)]
        yield from (root / name for root in roots for name in names)
        # Unlike Path.is_dir, this takes any text.
        for folder in filter(os.path.isdir, (root / each for root in roots for each in texts if each.strip("./"))):
            yield from (folder / name.lstrip("/") for name in names)
            yield from folder.glob("*.safetensors") if os.path.isfile(folder / "config.json") else ()  # noqa: PTH113


def native_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.name.endswith(_NATIVE_FORMATS) and each.is_file())


@lru_cache(maxsize=64)
def _texts(source: bytes) -> frozenset[str]:
    constants = (node.value for node in ast.walk(_parsed(source)) if isinstance(node, ast.Constant))
    return frozenset(each for each in constants if isinstance(each, str))


def unordered_places(sources: Iterable[Path]) -> Iterator[str]:
    """Where a set is numbered or listed without being sorted. A set of texts has another order in each process."""
    for source in (each for each in sources if each.suffix == ".py"):
        nodes = list(ast.walk(_parsed(source.read_bytes())))
        settled = {each for node in nodes if _calls(node, "sorted", "len") for each in ast.walk(node)}
        for node in (node for node in nodes if node not in settled):
            listed = node.args[:1] if isinstance(node, ast.Call) and _calls(node, "list", "tuple", "enumerate") else []
            listed += [each.iter for each in node.generators] if isinstance(node, ast.ListComp) else []
            yield from (f"{source.name}, line {each.lineno}" for each in listed if _is_set(each))


def _calls(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def _is_set(node: ast.AST) -> bool:
    return isinstance(node, ast.Set | ast.SetComp) or _calls(node, "set")


@lru_cache(maxsize=64)
def _parsed(source: bytes) -> ast.Module:
    """In Python 3.11, parsing fails if a garbage collection lets another thread parse meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return ast.parse(source)
    finally:
        if was_enabled:
            gc.enable()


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
    names = (name.split(".") for node in ast.walk(_parsed(source)) for name in _named_by(node, package))
    return frozenset(".".join(parts[: end + 1]) for parts in names for end in range(len(parts)) if all(parts))


def _named_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        above = package.rsplit(".", node.level - 1)[0] if node.level else None
        yield from (".".join(filter(None, [above, node.module, alias.name])) for alias in node.names)
