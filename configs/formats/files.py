"""From a config file in YAML, JSON or TOML to plain values."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import Node

from shardfit.core.errors import InputError
from shardfit.core.limits import DEEPEST_CONFIG, LARGEST_CONFIG, MOST_CONFIG_TEXT, MOST_CONFIG_VALUES
from shardfit.core.locations import redacted

# Tabs that indent a line, follow a colon or a dash, or stand before a comment or a line's end.
_TABS_AS_SPACE = re.compile(r"^\t+|(?<=[:-])\t+(?![\"'](\s|$))|\t+(?=#|\r?$)", re.MULTILINE)
# In every format, a comma or a line's end sets values apart, unless it is in quotes or in a comment.
_WRITTEN_VALUE = re.compile(r"""#.*|((?![\s\]}])(?:"[^"\n]*"|'[^'\n]*'|[^,\n])++)""")


def read_text(path: Path) -> str:
    """Read a config file's text, and refuse one with too many bytes or too many values.

    The values are counted roughly, by a pattern that fits every format.
    """
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_CONFIG + 1)
        if len(content) > LARGEST_CONFIG:
            raise InputError(
                f"{path} is larger than the limit of {LARGEST_CONFIG >> 20} MiB for a config. If it is data, "
                "write a config for it with `shardfit init FILE --target COLUMN`."
            )
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(
            f"Cannot read the config {path}: {error.strerror}. "
            "Check the path, or write one with `shardfit init FILE --target COLUMN`."
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save the config as UTF-8.") from error
    # The parsers of YAML and HOCON would take many seconds to reach the same count.
    values = [value for value in _WRITTEN_VALUE.findall(text) if value]
    if len(values) > MOST_CONFIG_VALUES:
        raise _too_many_values(str(path))
    return text


def read_settings(path: Path) -> dict[str, Any]:
    """Parse a config file in the format of its extension, or else as YAML."""
    parse = _PARSERS.get(path.suffix.lower(), _parse_yaml_file)
    settings = _parse_within_limits(parse, read_text(path), str(path))
    if not isinstance(settings, dict):
        raise InputError(
            f"{path} holds no settings. A config is a YAML, JSON or TOML file with `name` and `tasks`; "
            "`shardfit init FILE --target COLUMN` writes one."
        )
    return settings


def parse_value(text: str, origin: str) -> Any:
    """Parse the YAML value of an override. Errors name the `origin`."""
    return _parse_within_limits(_parse_yaml, text, origin)


def too_deep(origin: str) -> InputError:
    """Make the error for settings that are nested too deeply."""
    return InputError(f"{origin} is nested deeper than the limit of {DEEPEST_CONFIG} levels. Check its brackets.")


def _too_many_values(origin: str) -> InputError:
    """Make the error for settings that hold too many values."""
    return InputError(
        f"{origin} holds more than the limit of {MOST_CONFIG_VALUES:,} values. Use a glob for many files."
    )


class SizeCounter:
    """A count of a config's values and characters, which refuses it once either passes its limit.

    A few lines of a config can refer to each other so often that they stand for billions of values.
    """

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._values = 0
        self._characters = 0

    def add(self, settings: object) -> None:
        """Add the settings' values and characters to the running totals, and refuse too many or too deep a nesting.

        It goes a level at a time, so a value that is referred to often counts each time, and a cycle ends as too deep.
        """
        level = [_unwrapped(settings)]
        for _ in range(DEEPEST_CONFIG):
            groups = [each for each in level if isinstance(each, Mapping | list)]
            self._values += sum(map(len, groups))
            self._characters += sum(len(each) for each in level if isinstance(each, str))
            if self._values > MOST_CONFIG_VALUES:
                raise _too_many_values(self._origin)
            if self._characters > MOST_CONFIG_TEXT:
                raise InputError(
                    f"{self._origin} stands for more than the limit of {MOST_CONFIG_TEXT >> 20} MiB of text. Refer to "
                    "long values less often."
                )
            level = [_unwrapped(member) for group in groups for member in _members(group)]
            if not level:
                return
        raise too_deep(self._origin)


def check_size(settings: object, origin: str) -> None:
    """Refuse settings with too many values, too much text or too many levels."""
    SizeCounter(origin).add(settings)


def _unwrapped(value: object) -> object:
    """Return what a node of a YAML document holds, and any other value as it is."""
    return value.value if isinstance(value, Node) else value


def _members(group: Mapping[Any, Any] | list[Any]) -> Iterator[object]:
    """Yield the items of a list, or the keys and values of a mapping. A YAML node holds those in pairs."""
    members = group.items() if isinstance(group, Mapping) else group
    for member in members:
        if isinstance(member, tuple):
            yield from member
        else:
            yield member


def _parse_within_limits(parse: Callable[[str, str], Any], text: str, origin: str) -> Any:
    """Parse the text, and refuse settings that are too deeply nested or too large. Errors name the `origin`."""
    try:
        settings = parse(text, origin)
    except RecursionError:
        raise too_deep(origin) from None
    check_size(settings, origin)
    return settings


def _parse_yaml_file(text: str, origin: str) -> Any:
    """Parse YAML in which tabs may stand for spaces."""
    # Beside lines that are indented with spaces, the width of a tab is anyone's guess.
    indents_with_spaces = re.search(r"^\t* +[^\s#]", text, re.MULTILINE)
    indents_with_tabs = re.search(r"^ *\t+ *[^\s#]", text, re.MULTILINE)
    if not (indents_with_spaces and indents_with_tabs):
        text = _TABS_AS_SPACE.sub(lambda tabs: "  " * len(tabs[0]), text)
    return _parse_yaml(text, origin)


def _parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML, with errors that name the line and never quote it."""
    try:
        yaml = YAML(typ="safe", pure=True)
        # Merge keys are multiplied out as the values are built, so the nodes are counted first.
        document = yaml.compose(text)
        check_size(document, origin)
        return None if document is None else yaml.constructor.construct_document(document)
    except InputError:
        raise
    except MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a credential.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{origin}{line} is not valid YAML: {redacted(str(error.problem))}. "
            "Indent with spaces, give each key once, and quote values that hold punctuation."
        ) from None
    except YAMLError as error:
        raise InputError(f"{origin} is not YAML text. Save the config as UTF-8.") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin} has a value that is not what it looks like: {error}. Quote it.") from None


def _parse_json(text: str, origin: str) -> Any:
    """Parse JSON, and refuse a key that is given twice."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Make a dict of a JSON object's pairs, and refuse a key that comes twice."""
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InputError(f"{origin} has the duplicate key {key!r}. Give each key once.")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{origin}, line {error.lineno} is not valid JSON: {error.msg}. Use double quotes, and no comments or "
            "commas before a closing bracket."
        ) from None


def _parse_toml(text: str, origin: str) -> Any:
    """Parse TOML, with an error that names the `origin` and the fix."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{origin} is not valid TOML: {error}. Quote all text, and give each key once.") from None


_PARSERS = {".json": _parse_json, ".toml": _parse_toml}
