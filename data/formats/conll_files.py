"""Sentences with a token on each line: CoNLL-U, and CoNLL columns."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise

from shardfit.core.errors import InputError, listed
from shardfit.data.formats.sentence_files import NumberedLines, Sentence, SentenceFile
from shardfit.data.values.rows import counted

_OPENING_SENTENCES = 50
# Word, POS, NE, and then a label and a head. Lines with further such pairs have the same layout.
_WIDTH_WITH_HEADS = 5
_CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_TARGETS = ("upos", "xpos", "deprel", "feats", "lemma")


class ConlluFile(SentenceFile):
    """A CoNLL-U file, in which the task's target names the field that holds the label."""

    format = "conllu"

    def _parse(self, lines: NumberedLines) -> Sentence:
        """Parse one sentence's lines. Comments, ranges and empty nodes are kept, but are no tokens."""
        label = self._label_column()
        sentence = Sentence(lines[0][0], [line.split("\t") for _, line in lines])
        numbers: list[int] = []
        for (number, line), fields in zip(lines, sentence.lines, strict=True):
            if not line.startswith("#") and self._is_word(number, fields, expected=len(numbers) + 1):
                sentence.tokens.append(fields)
                numbers.append(number)
                if self.labelled and fields[label] == "_" and _CONLLU_FIELDS[label] in ("upos", "deprel"):
                    raise InputError(f"{self}, line {number} has no {self.target}. Fill it in, or use a labelled file.")
        if not numbers:
            return sentence
        heads = None
        if self.with_heads:
            column = _CONLLU_FIELDS.index("head")
            pairs = zip(numbers, sentence.tokens, strict=True)
            heads = [self._head(line, fields[column], len(numbers), first=1) for line, fields in pairs]
        word = _CONLLU_FIELDS.index("form")
        pos = _CONLLU_FIELDS.index("upos")
        sentence.add_example(word=word, pos=pos, entity=None, label=label, heads=heads)
        return sentence

    def _label_column(self) -> int:
        """Return the index of the CoNLL-U field that the task's target names, and refuse any other target."""
        target = (self.target or "").lower()
        if target not in CONLLU_TARGETS:
            raise InputError(
                f"{self} is CoNLL-U, so the task's target must be one of {listed(CONLLU_TARGETS)}, "
                f"but it is {self.target!r}."
            )
        return _CONLLU_FIELDS.index(target)

    def _is_word(self, line: int, fields: list[str], expected: int) -> bool:
        """Check a token's line, and say whether it is a word. Ranges (2-3) and empty nodes (5.1) are not."""
        if len(fields) != len(_CONLLU_FIELDS):
            raise InputError(f"{self}, line {line} has {len(fields)} fields. CoNLL-U has 10, with tabs between them.")
        if fields[0] != str(expected) and not re.fullmatch(r"[0-9]+[-.][0-9]+", fields[0]):
            raise InputError(
                f"{self}, line {line} has the id {fields[0]!r} where {expected} is due. "
                "Number the words from 1, and put a blank line between sentences."
            )
        return fields[0] == str(expected)


class ColumnsFile(SentenceFile):
    """A file of CoNLL columns.

    They are word and label; word, POS and label; word, POS, NE and label; or word, POS, NE and (label, head) pairs. A
    column before these may number the tokens. Such a file may have comments, since no token's line starts with #.
    """

    format = "conll"

    @cached_property
    def _word_column(self) -> int:
        """The column of the words: 1 if the first sentences show that column 0 numbers the tokens, and else 0."""
        runs = islice((lines for is_blank, lines in self._runs() if not is_blank), _OPENING_SENTENCES)
        opening = [[line.split() for _, line in run if not line.startswith(("#", "-DOCSTART-"))] for run in runs]
        pairs = [(before[0], after[0]) for sentence in opening for before, after in pairwise(sentence)]
        counting = sum(
            bool(re.fullmatch("[0-9]{1,9}", before)) and after == str(int(before) + 1) for before, after in pairs
        )
        # Numbers that have only a label beside them are the words.
        fewest_fields = 3 if self.labelled else 2
        is_numbered = counting > len(pairs) / 2 and all(len(each) >= fewest_fields for each in chain(*opening))
        return 1 if is_numbered else 0

    def _sentences(self) -> Iterator[Sentence]:
        """Yield the sentences, and refuse a labelled one whose columns are laid out unlike the first's."""
        # A lone line with the wrong fields would pass for a sentence of another layout.
        usual = None
        for sentence in super()._sentences():
            if sentence.tokens and self.labelled:
                width = len(sentence.tokens[0])
                usual = usual or width
                if min(width, _WIDTH_WITH_HEADS) != min(usual, _WIDTH_WITH_HEADS):
                    raise self._ragged(sentence.first_line, width, usual)
            yield sentence

    def _parse(self, lines: NumberedLines) -> Sentence:
        """Parse one sentence's lines into an example for each of its label columns, and refuse uneven lines.

        Fields are split at tabs, or at spaces in a line with no tab. `word` is the words' column, which is 1 if column
        0 numbers the tokens, and only then are lines with # comments. Those and -DOCSTART- lines are kept, but are no
        tokens.
        """
        separator = "\t" if "\t" in lines[-1][1] or " " not in lines[-1][1] else " "
        split = [re.split(r" *\t[ \t]*" if "\t" in line else " +", line) for _, line in lines]
        word = self._word_column
        numbered = [(at, fields) for (at, _), fields in zip(lines, split, strict=True) if fields[0] != "-DOCSTART-"]
        numbered = [(at, fields) for at, fields in numbered if not (word and fields[0].startswith("#"))]
        sentence = Sentence(lines[0][0], split, separator, [fields for _, fields in numbered])
        if not numbered:
            return sentence
        width = len(sentence.tokens[0])
        for number, fields in numbered:
            if len(fields) != width:
                raise self._ragged(number, len(fields), width)
            if word and (width < 2 or not fields[0].isdecimal()):
                raise InputError(
                    f"{self}, line {number} has no token's number and word, though the first column numbers the "
                    "tokens before it. Fix the line."
                )
        for label in self._label_columns(sentence, width):
            heads = None
            if self.with_heads:
                heads = [self._head(at, each[label + 1], len(numbered), first=0) for at, each in numbered]
            # A tag is there only if the label comes after it.
            last = len(sentence.tokens[0]) - 1
            pos = word + 1 if word + 1 < last else None
            entity = word + 2 if word + 2 < last else None
            sentence.add_example(word, pos, entity, label, heads)
        return sentence

    def _label_columns(self, sentence: Sentence, width: int) -> Sequence[int]:
        """Return the indices of a sentence's label columns, and refuse a layout that leaves them in doubt.

        A target gives the column's number, from 1. With none, word, POS and NE may be followed by pairs of label and
        head, and each pair's label counts. Otherwise it is the last of up to four columns. If a file for prediction
        lacks the column, one of _ is inserted into the sentence's tokens.
        """
        place = f"{self}, line {sentence.first_line} has {counted(width, 'column')}"
        word = self._word_column
        own = width - word
        has_pairs = own >= _WIDTH_WITH_HEADS and own % 2 == 1 and width != len(_CONLLU_FIELDS)
        if word and self.with_heads:
            raise InputError(
                f"{self}: the first column numbers the tokens, which leaves open where heads count from. Remove that "
                "column and count heads from 0, or set read.format to conllu."
            )
        if self.target is not None:
            if self.with_heads or not re.fullmatch("[2-9]|[1-9][0-9]+", self.target):
                raise InputError(
                    f"{self} is read as CoNLL columns, but the task's target is {self.target!r}. Leave it out, give a "
                    "tagging task a column's number from 2 on, or set read.format to conllu."
                )
            column = int(self.target) - 1
            present = int(self.target) <= width
        elif has_pairs:
            return range(word + 3, width, 2)
        elif self.with_heads:
            if self.labelled or width != 4:
                raise InputError(f"{place}, but a dual task needs word, POS, NE and then pairs of label and head.")
            column = 3
            present = False
        elif own > 4:
            raise InputError(f"{place}. Set the task's target to the label's column, or read.format to conllu.")
        else:
            present = self._ends_in_a_label(own)
            column = width - 1 if present else width
        if not present and self.labelled:
            raise InputError(
                f"{place}, so it has no label in column {column + 1}. Add it, or correct the task's target."
            )
        if not present:
            for fields in sentence.tokens:
                fields.insert(column, "_")
        return [min(column, len(sentence.tokens[0]) - 1)]

    def _ends_in_a_label(self, columns: int) -> bool:
        """Say whether the last of one to four columns is a label."""
        if columns == 1:
            return False
        if self.labelled:
            return True
        # Three columns with no labels are word, POS and NE, and two are word and POS if the model takes that.
        if columns == 2:
            return "pos" not in self.wanted
        return columns != 3

    def _ragged(self, line: int, width: int, usual: int) -> InputError:
        """Build the error for a line that has another number of fields than the lines before it."""
        return InputError(
            f"{self}, line {line} has {counted(width, 'field')}, but the lines before it have {usual}. "
            "Fix the line, or put tabs between fields that hold spaces."
        )
