"""The data files that a user's code reads, such as a JSON file of layer sizes."""

import ast
import hashlib
import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from shardfit.learning.runtime.own_files import is_installed, parsed

_opened: ContextVar[dict[Path, bool] | None] = ContextVar("opened", default=None)
_NO_DATA = (".py", ".pyc", ".so", ".pem", ".crt")
# Libraries read these in native code, where Python does not see them being opened.
_NATIVE_FORMATS = (".safetensors", ".parquet", ".feather", ".arrow", ".h5", ".hdf5", ".onnx", ".pt", ".sqlite")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib", "/run/secrets", "/var/run/secrets")
# Where libraries keep what they have downloaded, if that is not in a hidden folder.
_DOWNLOAD_FOLDERS = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TIKTOKEN_CACHE_DIR")


@contextmanager
def noting_reads(paths: set[Path], known: Container[Path] = ()) -> Iterator[None]:
    """Add to `paths` the user's data files that this thread only reads within the block, except `known` ones."""
    _listen()
    opened: dict[Path, bool] = {}
    token = _opened.set(opened)
    try:
        yield
    finally:
        _opened.reset(token)
        paths.update(path for path, writes in opened.items() if not (writes or path in known) and _is_data(path))


def named_files(sources: Iterable[Path]) -> Iterator[Path]:
    """Yield the possible paths of data files, such as .parquet or .pt, that string literals in these sources name.

    Libraries open such files in native code, where Python does not see it. They are looked for beside each source and
    in the working directory. A folder's name and a file's may be written apart, and a pretrained model's folder stands
    for its weights.
    """
    for source in sources:
        if source.suffix != ".py":
            continue
        texts = _texts(source.read_bytes())
        names = [each for each in texts if each.endswith(_NATIVE_FORMATS)]
        for root in {source.parent, Path.cwd()}:
            yield from (root / name for name in names)
            # Unlike Path.is_dir, this takes any text.
            for folder in filter(os.path.isdir, (root / each for each in texts if each.strip("./"))):
                yield from (folder / name.lstrip("/") for name in names)
                if os.path.isfile(folder / "config.json"):  # noqa: PTH113
                    yield from folder.glob("*.safetensors")


def native_files(folder: Path) -> list[Path]:
    """List the folder's files that libraries read in native code."""
    return sorted(each for each in folder.iterdir() if each.name.endswith(_NATIVE_FORMATS) and each.is_file())


@lru_cache(maxsize=64)
def _texts(source: bytes) -> frozenset[str]:
    """Collect the string literals of a source file."""
    constants = (node.value for node in ast.walk(parsed(source)) if isinstance(node, ast.Constant))
    return frozenset(each for each in constants if isinstance(each, str))


def is_cached(path: Path, root: Path) -> bool:
    """Whether a file belongs to a library or a cache. The project at `root` may itself lie in a hidden folder."""
    common = Path(os.path.commonpath([path, root]))
    own = path.parts[len(common.parts) :]
    folders = [os.path.expanduser(os.environ[name]) for name in _DOWNLOAD_FOLDERS if os.environ.get(name)]  # noqa: PTH111
    folders += [f"{sys.prefix}/{each}" for each in ("lib", "share", "ssl")]
    # The hub's folder for a model may be anywhere.
    is_hidden = any(part.startswith((".", "models--")) or part.endswith(".egg-info") for part in own)
    return is_hidden or any(map(path.is_relative_to, folders))


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents and names but not their folders, so that a project may move. No file gives ""."""
    hashes = sorted(hash_file(path) + path.name for path in paths if path.is_file())
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest() if hashes else ""


def hash_file(path: Path) -> str:
    """Hash a file's content. It is read again only if it has changed."""
    facts = path.stat()
    return _hash(path, facts.st_ctime_ns, facts.st_size)


@lru_cache(maxsize=1024)
def _hash(path: Path, changed: int, size: int) -> str:
    """Hash a file's content. `changed` and `size` are only part of the cache's key, so an edit is read anew."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_data(path: Path) -> bool:
    """Whether a file may be the user's data, and is not code or the system's."""
    return path.suffix not in _NO_DATA and not is_installed(path) and not any(map(path.is_relative_to, _SYSTEM_FOLDERS))


@cache
def _listen() -> None:
    """Install the audit hook that records opened files for `noting_reads`, once in a process."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        """Record the path of a file that is being opened, and whether it has ever been opened for writing."""
        if event != "open":
            return
        opened = _opened.get()
        file, _, flags = arguments
        if opened is None or isinstance(file, int):
            return
        path = Path(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100
        # np.memmap opens for both reading and writing, even to read.
        writes = bool(flags & (os.O_WRONLY | os.O_CREAT))
        opened[path] = opened.get(path, False) or writes

    sys.addaudithook(note)
