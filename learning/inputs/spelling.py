"""When two spellings of a category or label mean the same."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from datetime import time
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = r"(?i)^[+-]?((0|[1-9]\d{0,99})(\.\d*)?|\.\d+)(e[+-]?\d\d?)?$"
_SHORTEST_NUMBER = r"^(0|-?[1-9]\d*)$"
_DIGITS = r"^[+-]?\d[\d.,]{0,40}$"
_HOURS = r"([01]\d|2[0-3])"
_ZONED_TIME = rf"^{_HOURS}:[0-5]\d:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_HOURS}(:?[0-5]\d)?)$"
_FEWEST_ENDINGS_OF_LISTS = 11


def canonical(values: pa.Array) -> pa.Array:
    """Text as it is compared, so that the file's format leaves no trace.

    `1.0`, `+1` and `1e0` are `1`, `True` and `TRUE` are `true`, a no-break space is a space, a date has no
    midnight after it, and `14:05:00+00` is `14:05:00+00:00`. All else, `007` too, stays as written.
    """
    encoded = pc.dictionary_encode(values)
    words = pc.replace_substring(encoded.dictionary, "\N{NO-BREAK SPACE}", " ")
    words = pc.replace_substring_regex(words, r"^((?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d)\.0+$", r"\1")
    words = pc.replace_substring_regex(words, r"^(\d{4}-\d\d-\d\d)[ T]00:00:00$", r"\1")
    words = _rewritten(words, pc.match_substring_regex(words, _ZONED_TIME), _iso_time)
    is_spelt = pc.and_not(pc.match_substring_regex(words, _NUMBER), pc.match_substring_regex(words, _SHORTEST_NUMBER))
    words = _rewritten(words, is_spelt, _shortest)
    is_boolean = pc.is_in(words, pa.array(["True", "TRUE", "False", "FALSE"]))
    return pc.if_else(is_boolean, pc.utf8_lower(words), words).take(encoded.indices)


def composed(text: pa.Array) -> pa.Array:
    """An accent may be saved as a character of its own. Arrow's utf8_normalize does not join it to its letter."""
    if not (is_ascii := pc.string_is_ascii(text)).false_count:
        return text
    return _rewritten(text, pc.invert(is_ascii), lambda each: unicodedata.normalize("NFC", each))


def respelt(values: pa.Array, choose: Callable[[str, str], str]) -> pa.Array:
    """What `choose` makes of each value and its canonical form."""
    encoded = pc.dictionary_encode(values)
    spellings = map(choose, encoded.dictionary.to_pylist(), canonical(encoded.dictionary).to_pylist())
    return pa.array(spellings, pa.string()).take(encoded.indices)


def spelt_as(values: pa.Array, known: pa.Array) -> pa.Array:
    """Each value as the one in `known` that it stands for, or in its canonical form if there is none."""
    encoded = pc.dictionary_encode(values)
    written = encoded.dictionary
    keys = canonical(encoded.dictionary)
    found = pc.coalesce(known.take(pc.index_in(written, known)), known.take(pc.index_in(keys, known)))
    if found.null_count and len(known):
        found = pc.coalesce(found, known.take(pc.index_in(keys, canonical(known))))
        if (open_ := pc.and_(found.is_null(), pc.match_substring_regex(written, _DIGITS))).true_count:
            found = pc.replace_with_mask(found, open_, _equal_numbers(written.filter(open_), known))
    return pc.coalesce(found, keys).take(encoded.indices)


def lists_of_labels(labels: Collection[str]) -> list[str]:
    """The labels such as 3,17 that list others, unless all could be numbers with a decimal comma."""
    own = set(labels)
    lists = [label for label in labels if re.fullmatch(r"\d+(,\d+)+", label) and own.issuperset(label.split(","))]
    endings = {label.partition(",")[2] for label in lists}
    return lists if len(endings) >= _FEWEST_ENDINGS_OF_LISTS or any("," in each for each in endings) else []


def joined_labels(labels: Iterable[str], known: Collection[str]) -> tuple[str, str] | None:
    """The first label that is known ones with a sign between them, and that sign."""
    found = ((label, sign) for label in labels for sign in ",;|" if sign in label)
    own = set(known)
    return next(((label, sign) for label, sign in found if own >= set(map(str.strip, label.split(sign)))), None)


def _equal_numbers(values: pa.Array, known: pa.Array) -> pa.Array:
    """For each value, the only known one that may be the same number, as 01001 is 1001 and 1,5 is 1.5."""
    owners = defaultdict[str, set[str]](set)
    for level in known.filter(pc.match_substring_regex(known, _DIGITS)).to_pylist():
        for number in _readings(level):
            owners[number].add(level)

    def match(value: str) -> str | None:
        found = {level for number in _readings(value) for level in owners.get(number, ())}
        # Two that both have a comma may be lists, as 3,1 and 3,10 are.
        return level if len(found) == 1 and not ("," in (level := found.pop()) and "," in value) else None

    return pa.array(map(match, values.to_pylist()), pa.string())


def _readings(text: str) -> set[str]:
    return {
        _shortest(text.replace(group, "").replace(point, "."))
        for point, group in (".,", ",.")
        if re.fullmatch(rf"[+-]?(\d+|[1-9]\d?\d?([{group}]\d{{3}})+)([{point}]\d+)?", text)
    }


def _iso_time(text: str) -> str:
    return time.fromisoformat(text).isoformat()


def _shortest(number: str) -> str:
    exact = Decimal(number)
    rounded = exact if exact == int(exact) else Decimal(repr(float(exact)))
    return str(int(rounded)) if rounded == int(rounded) else f"{rounded:f}"


def _rewritten(text: pa.Array, where: pa.Array, rewrite: Callable[[str], str]) -> pa.Array:
    if not where.true_count:
        return text
    return pc.replace_with_mask(text, where, pa.array(map(rewrite, text.filter(where).to_pylist()), text.type))


def look_alikes(commonest_first: Iterable[str]) -> dict[str, str]:
    """Each label that differs from a commoner one only by letter case, letter width or a full stop, with that one."""
    first: dict[str, str] = {}
    return {
        label: usual
        for label in commonest_first
        if (usual := first.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label
    }
