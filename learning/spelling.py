"""When two spellings of a category or label mean the same."""

import pyarrow as pa
import pyarrow.compute as pc


def canonical(values: pa.Array) -> pa.Array:
    """Text as it is compared, so that the file's format leaves no trace.

    `1.0` is `1`, and `True` and `TRUE` are `true`. Everything else, `007` included, stays as written.
    """
    encoded = pc.dictionary_encode(values)
    words = pc.replace_substring_regex(encoded.dictionary, r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1")
    is_boolean = pc.is_in(words, pa.array(["True", "TRUE", "False", "FALSE"]))
    return pc.if_else(is_boolean, pc.utf8_lower(words), words).take(encoded.indices)
