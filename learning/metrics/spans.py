"""Entity spans in IOB, IOBES or BILOU labels, by the rules of the CoNLL shared tasks' scorer."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardfit.core.seeds import derive_seed

Integers = NDArray[np.int64]
Span = tuple[int, int, int]

OUTSIDE = "O"


def marks_spans(labels: Sequence[str]) -> bool:
    """Whether all labels are tags of a scheme such as BIO, IOBES or BILOU, as in B-PER, I-PER and O.

    A bare L or U could mean anything, so those count only if there is also a bare B.
    """
    form = "[BIESLU](-.+)?" if "B" in labels else "[BIES](-.+)?|[LU]-.+"
    return all(label == OUTSIDE or re.fullmatch(form, label) for label in labels)


def span_codes(labels: Sequence[str]) -> Integers:
    """Encode each label as its prefix and a hash of its type, which also works for labels that training never saw."""
    codes = [(ord(label[0]), derive_seed(label.partition("-")[2])) for label in labels]
    return np.array(codes, dtype=np.int64).reshape(-1, 2)


def find_spans(codes: Integers, is_first: NDArray[np.bool_]) -> set[Span]:
    """Find the first token, last token and type of each entity span.

    `codes` has a row for each token: its label's first letter and a hash of its type, as the B and PER of B-PER. A span
    begins at B, S or U, after E, L, S, U or O, where the type changes, and at a sentence's start, which `is_first`
    marks.
    """
    prefixes, types = codes.T

    def among(letters: str) -> NDArray[np.bool_]:
        """Flag the tokens whose label starts with one of these letters, such as the B of B-PER."""
        return np.isin(prefixes, [ord(letter) for letter in letters])

    inside = ~among(OUTSIDE)
    breaks_before = is_first | among("BSUO") | np.roll(among("ELSUO"), 1) | (types != np.roll(types, 1))
    firsts = np.flatnonzero(inside & breaks_before)
    lasts = np.flatnonzero(inside & np.roll(breaks_before, -1))
    return set(zip(firsts.tolist(), lasts.tolist(), types[firsts].tolist(), strict=True))
