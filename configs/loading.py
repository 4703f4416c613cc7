"""From a file, a mapping and `--set` to a checked Config, or to one clear error."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from shardfit.configs.formats import hocon
from shardfit.configs.formats.files import parse_value, read_settings, read_text
from shardfit.configs.keys import ANY_NAME, dotted_keys
from shardfit.configs.reading import TABLE_KEYS, ReadConfig
from shardfit.configs.schema import Config
from shardfit.configs.section import Section
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted, redacted_within

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

# Added to the likeness of two keys' names, which is from 0 to 1.
_SAME_SECTION_BONUS = 0.25

_forced: list[Sequence[str]] = []
_is_unforced: ContextVar[bool] = ContextVar("is_unforced", default=False)


@contextmanager
def forcing(overrides: Sequence[str]) -> Iterator[None]:
    """Apply these overrides last to every config that this process loads within the block."""
    _forced.append(overrides)
    try:
        yield
    finally:
        _forced.pop()


@contextmanager
def unforced() -> Iterator[None]:
    """Suspend `forcing`, for a config that was derived from a loaded one and must keep its changes."""
    token = _is_unforced.set(True)
    try:
        yield
    finally:
        _is_unforced.reset(token)


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read and check a config.

    Args:
        source: The path of a config file, its settings as a mapping, or a `Config`. Relative paths start at the file,
            or else at the working directory.
        overrides: Settings to change, each as KEY=VALUE. The value is YAML.

    Returns:
        The config, with its defaults filled in.

    Raises:
        InputError: A key or value is wrong. The message names it and the fix.

    Example:
        >>> config = shardfit.load_config("income.yaml", ["training.max_epochs=5"])
        >>> config.training.max_epochs
        5
    """
    return Settings.read(source, overrides).checked()


@dataclass(frozen=True)
class Settings:
    """A config as it is written, before defaults. Relative paths start at `base`, and errors name the `origin`."""

    values: Mapping[str, Any] = field(repr=False)
    base: Path
    origin: str = "config"
    path: Path | None = None

    @classmethod
    def read(cls, source: ConfigSource, overrides: Iterable[str] = ()) -> Self:
        """Read a file, a mapping or a Config, and apply the overrides."""
        if isinstance(source, Config | Mapping):
            given = source.model_dump() if isinstance(source, Config) else source
            return cls(_overridden(given, overrides, parse_value), Path())
        path = Path(source).expanduser()
        return cls(_overridden(_read_file(path), overrides, parse_value), path.parent, str(source), path)

    def with_value(self, path: Sequence[str], value: Any) -> Self:
        """Return a copy with one key set. `path` has the parts of its dotted name."""
        return replace(self, values=_with_value(self.values, list(path), value))

    def with_values(self, dotted: Mapping[str, Any], origin: str | None = None) -> Self:
        """Return a copy with these dotted keys set, whose errors name `origin` if one is given."""
        changed = replace(self, origin=origin or self.origin)
        for key, value in dotted.items():
            changed = changed.with_value(key.split("."), value)
        return changed

    def checked(self) -> Config:
        """Apply any forced overrides, fill in the defaults, and check the result."""
        forced = [] if _is_unforced.get() else _forced
        try:
            values = _overridden(self.values, chain(*forced), parse_value)
            return Config.model_validate(values, context={"base": self.base})
        except ValidationError as error:
            raise InputError(f"{self.origin}: {_explain(error)}") from None


def override_reading(read: ReadConfig, overrides: Sequence[str], *, is_sentences: bool = False) -> ReadConfig:
    """Apply overrides of the form `delimiter=VALUE` to the settings for reading.

    With format=lines, the inherited keys that only tables use are dropped. A key that the format has no use for is
    refused, and `is_sentences` says that the files hold tagged sentences.
    """

    def parse(text: str, origin: str) -> Any:
        """Read a list, a mapping or null as YAML, and any other value as plain text, with escaped tabs restored."""
        # These values are mostly punctuation, which YAML would take for syntax.
        if text.startswith(("[", "{")) or text == "null":
            return parse_value(text, origin)
        return text.replace("\\t", "\t")

    try:
        is_lines = _overridden({}, overrides, parse).get("format") == "lines"
        inherited = read.model_dump(exclude=TABLE_KEYS if is_lines else None)
        read = ReadConfig.model_validate(_overridden(inherited, overrides, parse))
    except ValidationError as error:
        raise InputError(f"--read: {_explain(error)}") from None
    if fault := read.idle_setting(is_sentences=is_sentences):
        raise InputError(f"--read: {fault}.")
    return read


def hocon_values(source: ConfigSource) -> dict[str, Any]:
    """Read a HOCON config's own values by dotted key. Any other kind of config has none."""
    if isinstance(source, Config | Mapping) or Path(source).suffix.lower() not in hocon.SUFFIXES:
        return {}
    path = Path(source).expanduser()
    return hocon.read_hocon(path, read_text(path))


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turn settings by dotted key into nested sections."""
    settings: dict[str, Any] = {}
    for key, value in dotted.items():
        settings = _with_value(settings, key.split("."), value)
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    """Read a config file's settings as nested sections. A HOCON file is translated from clulab's keys."""
    if path.suffix.lower() in hocon.SUFFIXES:
        return nested(hocon.translate(path, hocon_values(path)))
    return read_settings(path)


def _overridden(
    settings: Mapping[str, Any], overrides: Iterable[str], parse: Callable[[str, str], Any]
) -> dict[str, Any]:
    """Return a copy of the settings with each KEY=VALUE applied. `parse` reads a value, given its text and origin."""
    result = dict(settings)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{redacted_within(override)!r} is not KEY=VALUE. Write it like training.max_epochs=5.")
        result = _with_value(result, key.strip().split("."), parse(text, f"The value of {key}"))
    return result


def _with_value(section: Any, path: list[str], value: Any) -> dict[str, Any]:
    """Return a copy of `section` with `value` at `path`, adding any sections on the way."""
    members = dict(section) if isinstance(section, Mapping) else {}
    first, *rest = path
    members[first] = _with_value(members.get(first), rest, value) if rest else value
    return members


def _explain(error: ValidationError) -> str:
    """Describe one of pydantic's errors with its key, its value and the fix."""
    # A misspelt key also shows up as a missing one, and the misspelling is the cause.
    unknown_keys = [each for each in error.errors() if each["type"] == "extra_forbidden"]
    problem = unknown_keys[0] if unknown_keys else error.errors()[0]
    path = [str(part) for part in problem["loc"]]
    explain = _EXPLANATIONS.get(problem["type"], _wrong_value)
    return explain(path, problem)


def _keys_for(path: list[str]) -> dict[str, str]:
    """Map each known key to its description, spelt with the name of the task or part that the path uses."""
    name = next((later for heading, later in pairwise(path) if heading in ("tasks", "parts")), ANY_NAME)
    return {key.replace(ANY_NAME, name): info.description or "" for key, info in dotted_keys()}


def _unknown_key(path: list[str], _problem: ErrorDetails) -> str:
    """Explain an unknown key, and suggest the known one that is most like it."""

    def closeness(key: str) -> float:
        """Score how like the unknown key a known one is. One of the same section gets a bonus."""
        section, _, name = key.rpartition(".")
        likeness = difflib.SequenceMatcher(None, path[-1].lower(), name).ratio()
        if section == ".".join(path[:-1]):
            likeness += _SAME_SECTION_BONUS
        return likeness

    return f"{'.'.join(path)} is not a setting. Did you mean {max(_keys_for(path), key=closeness)}?"


def _missing_key(path: list[str], _problem: ErrorDetails) -> str:
    """Explain that a required key is missing, with its description."""
    key = ".".join(path)
    return f"{key} is missing. Add it. {_keys_for(path).get(key, '')}".rstrip()


def _not_a_section(path: list[str], problem: ErrorDetails) -> str:
    """Explain a single value that stands where keys belong, and name those keys."""
    key = ".".join(path)
    members = [known.rpartition(".")[2] for known in _keys_for(path) if known.rpartition(".")[0] == key]
    if path[:2] == ["retrain", "floors"]:
        shape = "a task, a metric and a number, as in floors: {TASK: {accuracy: 0.8}}"
    elif members:
        shape = f"keys under it: {', '.join(members)}"
    else:
        shape = "a name for each entry, with its keys under it"
    return f"{key} is {_shown(problem)}, but it needs {shape}."


def _wrong_value(path: list[str], problem: ErrorDetails) -> str:
    """Explain a refused value with pydantic's reason. A whole section or a possible secret is not quoted."""
    key = ".".join(path)
    reason = problem["msg"].removeprefix("Value error, ")
    # What was given as notify may be a secret.
    if isinstance(problem["input"], Mapping | Section) or path == ["notify"]:
        return f"{key}: {reason}."
    return f"{key} is {_shown(problem)}. {reason}."


def _shown(problem: ErrorDetails) -> str:
    """Write the refused value for a message, with any credential hidden."""
    return redacted(repr(redacted_within(problem["input"])))


_EXPLANATIONS = {
    "extra_forbidden": _unknown_key,
    "missing": _missing_key,
    "model_type": _not_a_section,
    "dict_type": _not_a_section,
}
