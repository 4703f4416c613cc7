"""Whether a column's name says that it holds ids."""

import re

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid|key))|.*[a-z](Id|ID|Key)")
_NUMBER_NAME = re.compile(r"(?i:.*[\W_](no\.?|nr\.?|num|number|ref))|.*[a-z](No|Nr|Number|Ref)")
_PERSON_NAME = re.compile(
    r"(?i)(customer|cust|client|user|patient|member|account|subscriber|subject|student|employee|household|person)"
    r"[\W_]?(id|no\.?|nr\.?|num|number|code|key|uuid)?"
)


def names_a_person(column: str) -> bool:
    return bool(_PERSON_NAME.fullmatch(column))


def may_name_a_group(column: str) -> bool:
    return names_an_id(column) or bool(_NUMBER_NAME.fullmatch(column))


def names_an_id(column: str) -> bool:
    return bool(_ID_NAME.fullmatch(column)) or names_a_person(column)
