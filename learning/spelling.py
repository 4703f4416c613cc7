"""When two spellings of a category or label mean the same."""

import unicodedata
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc


def canonical(values: pa.Array) -> pa.Array:
    """Text as it is compared, so that the file's format leaves no trace.

    `1.0` is `1`, `True` and `TRUE` are `true`, and a no-break space is a space. All else, `007` too, stays as written.
    """
    encoded = pc.dictionary_encode(values)
    words = pc.replace_substring_regex(encoded.dictionary, r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1")
    words = pc.replace_substring(words, "\N{NO-BREAK SPACE}", " ")
    is_boolean = pc.is_in(words, pa.array(["True", "TRUE", "False", "FALSE"]))
    return pc.if_else(is_boolean, pc.utf8_lower(words), words).take(encoded.indices)


def look_alikes(commonest_first: Iterable[str]) -> dict[str, str]:
    """Each label that differs from a commoner one only by letter case, letter width or a full stop, with that one."""
    first: dict[str, str] = {}
    return {
        label: usual
        for label in commonest_first
        if (usual := first.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label
    }
