"""Sentences with a token on each line: CoNLL-U, and CoNLL columns."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise

from shardfit.core.errors import InputError, listed
from shardfit.data.formats.sentence_files import NumberedLines, Sentence, SentenceFile

_OPENING_SENTENCES = 50
_CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_TARGETS = ("upos", "xpos", "deprel", "feats", "lemma")


class ConlluFile(SentenceFile):
    format = "conllu"

    def _parse(self, lines: NumberedLines) -> Sentence:
        label = self._label_column()
        sentence = Sentence(lines[0][0], [line.split("\t") for _, line in lines])
        numbers: list[int] = []
        for (number, line), fields in zip(lines, sentence.lines, strict=True):
            if not line.startswith("#") and self._is_word(number, fields, expected=len(numbers) + 1):
                sentence.tokens.append(fields)
                numbers.append(number)
                if self.labelled and fields[label] == "_" and _CONLLU_FIELDS[label] in ("upos", "deprel"):
                    raise InputError(f"{self}, line {number} has no {self.target}. Fill it in, or use a labelled file.")
        if numbers:
            pairs = zip(numbers, sentence.tokens, strict=True)
            heads = [self._head(at, each[6], len(numbers), first=1) for at, each in pairs] if self.with_heads else None
            sentence.add_example(word=1, pos=3, entity=None, label=label, heads=heads)
        return sentence

    def _label_column(self) -> int:
        target = (self.target or "").lower()
        if target not in CONLLU_TARGETS:
            raise InputError(
                f"{self} is CoNLL-U, so the task's target must be one of {listed(CONLLU_TARGETS)}, "
                f"but it is {self.target!r}."
            )
        return _CONLLU_FIELDS.index(target)

    def _is_word(self, line: int, fields: list[str], expected: int) -> bool:
        """Ranges such as 2-3 and empty nodes such as 5.1 are no words."""
        if len(fields) != len(_CONLLU_FIELDS):
            raise InputError(f"{self}, line {line} has {len(fields)} fields. CoNLL-U has 10, with tabs between them.")
        if fields[0] != str(expected) and not re.fullmatch(r"[0-9]+[-.][0-9]+", fields[0]):
            raise InputError(
                f"{self}, line {line} has the id {fields[0]!r} where {expected} is due. "
                "Number the words from 1, and put a blank line between sentences."
            )
        return fields[0] == str(expected)


class ColumnsFile(SentenceFile):
    """Word and label; word, POS and label; word, POS, NE and label; or word, POS, NE and (label, head) pairs.

    A column before these may number the tokens. Such a file may have comments, since none of its lines starts with #.
    """

    format = "conll"

    @cached_property
    def _word_column(self) -> int:
        runs = islice((lines for is_blank, lines in self._runs() if not is_blank), _OPENING_SENTENCES)
        opening = [[line.split() for _, line in run if not line.startswith(("#", "-DOCSTART-"))] for run in runs]
        pairs = [(before[0], after[0]) for sentence in opening for before, after in pairwise(sentence)]
        counting = sum(
            bool(re.fullmatch("[0-9]{1,9}", before)) and after == str(int(before) + 1) for before, after in pairs
        )
        # Numbers that have only a label beside them are the words.
        return int(counting > len(pairs) / 2 and all(len(each) > 1 + self.labelled for each in chain(*opening)))

    def _sentences(self) -> Iterator[Sentence]:
        # A lone line with the wrong fields would pass for a sentence of another layout.
        usual = None
        for sentence in super()._sentences():
            if sentence.tokens and self.labelled:
                width = len(sentence.tokens[0])
                usual = usual or width
                if min(width, 5) != min(usual, 5):
                    raise self._ragged(sentence.first_line, width, usual)
            yield sentence

    def _parse(self, lines: NumberedLines) -> Sentence:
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
            heads = (
                [self._head(at, each[label + 1], len(numbered), first=0) for at, each in numbered]
                if self.with_heads
                else None
            )
            now = len(sentence.tokens[0]) - word
            sentence.add_example(word, word + 1 if now > 2 else None, word + 2 if now > 3 else None, label, heads)
        return sentence

    def _label_columns(self, sentence: Sentence, width: int) -> Sequence[int]:
        """Where the labels are. In a file for prediction that has no such column, one is made."""
        place = f"{self}, line {sentence.first_line} has {width} column{'s' * (width > 1)}"
        word = self._word_column
        own = width - word
        has_pairs = own >= 5 and own % 2 == 1 and width != len(_CONLLU_FIELDS)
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
            # Three columns with no labels are word, POS and NE, and two are word and POS if the model takes that.
            present = own > 1 and (self.labelled or own not in (3, 2 * ("pos" in self.wanted)))
            column = width - present
        if not present and self.labelled:
            raise InputError(
                f"{place}, so it has no label in column {column + 1}. Add it, or correct the task's target."
            )
        if not present:
            for fields in sentence.tokens:
                fields.insert(column, "_")
        return [min(column, len(sentence.tokens[0]) - 1)]

    def _ragged(self, line: int, width: int, usual: int) -> InputError:
        return InputError(
            f"{self}, line {line} has {width} field{'s' * (width > 1)}, but the lines before it have {usual}. "
            "Fix the line, or put tabs between fields that hold spaces."
        )
