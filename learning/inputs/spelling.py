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
    """Rewrite text in the form in which it is compared, so that the file's format leaves no trace.

    `1.0`, `+1` and `1e0` are `1`, `True` and `TRUE` are `true`, a no-break space is a space, a date has no
    midnight after it, and `14:05:00+00` is `14:05:00+00:00`. All else, `007` too, stays as written.
    """
    encoded = pc.dictionary_encode(values)
    words = pc.replace_substring(encoded.dictionary, "\N{NO-BREAK SPACE}", " ")
    words = pc.replace_substring_regex(words, r"^((?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d)\.0+$", r"\1")
    words = pc.replace_substring_regex(words, r"^(\d{4}-\d\d-\d\d)[ T]00:00:00$", r"\1")
    words = _rewritten(words, pc.match_substring_regex(words, _ZONED_TIME), _iso_time)
    is_number = pc.match_substring_regex(words, _NUMBER)
    is_shortest = pc.match_substring_regex(words, _SHORTEST_NUMBER)
    words = _rewritten(words, pc.and_not(is_number, is_shortest), _shortest)
    is_boolean = pc.is_in(words, pa.array(["True", "TRUE", "False", "FALSE"]))
    return pc.if_else(is_boolean, pc.utf8_lower(words), words).take(encoded.indices)


def composed(text: pa.Array) -> pa.Array:
    """Join accents to their letters (Unicode's NFC), which Arrow's utf8_normalize does not do."""
    is_ascii = pc.string_is_ascii(text)
    if not is_ascii.false_count:
        return text
    return _rewritten(text, pc.invert(is_ascii), lambda each: unicodedata.normalize("NFC", each))


def respelt(values: pa.Array, choose: Callable[[str, str], str]) -> pa.Array:
    """Replace each value with what `choose` returns for it and its canonical form."""
    encoded = pc.dictionary_encode(values)
    spellings = map(choose, encoded.dictionary.to_pylist(), canonical(encoded.dictionary).to_pylist())
    return pa.array(spellings, pa.string()).take(encoded.indices)


def spelt_as(values: pa.Array, known: pa.Array) -> pa.Array:
    """Replace each value with the one in `known` that it stands for, or else with its canonical form.

    An exact match comes first, then one of canonical forms, and then the only known value that may be the same number.
    """
    encoded = pc.dictionary_encode(values)
    written = encoded.dictionary
    keys = canonical(encoded.dictionary)
    found = pc.coalesce(known.take(pc.index_in(written, known)), known.take(pc.index_in(keys, known)))
    if found.null_count and len(known):
        found = pc.coalesce(found, known.take(pc.index_in(keys, canonical(known))))
        is_unmatched_number = pc.and_(found.is_null(), pc.match_substring_regex(written, _DIGITS))
        if is_unmatched_number.true_count:
            matches = _equal_numbers(written.filter(is_unmatched_number), known)
            found = pc.replace_with_mask(found, is_unmatched_number, matches)
    return pc.coalesce(found, keys).take(encoded.indices)


def lists_of_labels(labels: Collection[str]) -> list[str]:
    """Find the labels such as 3,17 that list other labels, unless all could be numbers with a decimal comma.

    Each part must be a label by itself. They count as lists only if one has several commas, or if they have more
    distinct endings than the ten that one decimal digit could give.
    """
    own = set(labels)
    lists = [label for label in labels if re.fullmatch(r"\d+(,\d+)+", label) and own.issuperset(label.split(","))]
    endings = {label.partition(",")[2] for label in lists}
    if len(endings) >= _FEWEST_ENDINGS_OF_LISTS or any("," in each for each in endings):
        return lists
    return []


def joined_labels(labels: Iterable[str], known: Collection[str]) -> tuple[str, str] | None:
    """Find the first label that is several known ones joined by a separator, and return it with the separator."""
    known_labels = set(known)
    for label in labels:
        for separator in ",;|":
            if separator in label and all(part.strip() in known_labels for part in label.split(separator)):
                return label, separator
    return None


def _equal_numbers(values: pa.Array, known: pa.Array) -> pa.Array:
    """Find for each value the only known one that may be the same number, as 01001 is 1001 and 1,5 is 1.5."""
    owners = defaultdict[str, set[str]](set)
    for level in known.filter(pc.match_substring_regex(known, _DIGITS)).to_pylist():
        for number in _possible_numbers(level):
            owners[number].add(level)

    def match(value: str) -> str | None:
        """Return the one known value that may be the same number, or None if there is none or several."""
        found = {level for number in _possible_numbers(value) for level in owners.get(number, ())}
        if len(found) != 1:
            return None
        level = found.pop()
        # Two that both have a comma may be lists, as 3,1 and 3,10 are.
        if "," in level and "," in value:
            return None
        return level

    return pa.array(map(match, values.to_pylist()), pa.string())


def _possible_numbers(text: str) -> set[str]:
    """Return the numbers that `text` may stand for, with a point or a comma as its decimal mark."""
    return {
        _shortest(text.replace(group, "").replace(point, "."))
        for point, group in (".,", ",.")
        if re.fullmatch(rf"[+-]?(\d+|[1-9]\d?\d?([{group}]\d{{3}})+)([{point}]\d+)?", text)
    }


def _iso_time(text: str) -> str:
    """Rewrite a time of day in its full ISO form, so that 14:05:00+00 becomes 14:05:00+00:00."""
    return time.fromisoformat(text).isoformat()


def _shortest(number: str) -> str:
    """Write a number with no exponent and no needless zeros.

    A whole number keeps all its digits. Any other is rounded to the nearest float.
    """
    exact = Decimal(number)
    rounded = exact if exact == int(exact) else Decimal(repr(float(exact)))
    return str(int(rounded)) if rounded == int(rounded) else f"{rounded:f}"


def _rewritten(text: pa.Array, where: pa.Array, rewrite: Callable[[str], str]) -> pa.Array:
    """Apply `rewrite` to the values for which `where` is true."""
    if not where.true_count:
        return text
    return pc.replace_with_mask(text, where, pa.array(map(rewrite, text.filter(where).to_pylist()), text.type))


def look_alikes(commonest_first: Iterable[str]) -> dict[str, str]:
    """Map each label to a commoner one from which it differs only by letter case, letter width or a full stop."""
    commonest_by_key: dict[str, str] = {}
    found = {}
    for label in commonest_first:
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        commonest = commonest_by_key.setdefault(key, label)
        if commonest != label:
            found[label] = commonest
    return found
