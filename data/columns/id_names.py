"""Whether a column's name says that it holds ids."""

import re

# With fewer values, a column such as customer holds categories.
FEWEST_PEOPLE = 30

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid|key))|.*[a-z](Id|ID|Key)")
_NUMBER_NAME = re.compile(r"(?i:.*[\W_](no\.?|nr\.?|num|number|ref))|.*[a-z](No|Nr|Number|Ref)")
_PERSON = "customer|cust|client|user|patient|member|account|subscriber|subject|student|employee|household|person"
_PERSON_NAME = re.compile(rf"(?i)({_PERSON})[\W_]?(id|no\.?|nr\.?|num|number|code|key|uuid)?")
# Unlike one named account or user_num, such a column holds no amounts.
_PERSONAL_ID_NAME = re.compile(rf"(?i)({_PERSON})[\W_]?(id|no\.?|nr\.?|key|uuid)")
_CONTACT_NAME = re.compile(rf"(?i)({_PERSON})[\W_]?name|(({_PERSON})[\W_]?)?(e-?mail|phone)([\W_]?(address|number))?")


def names_a_person(column: str) -> bool:
    """Say whether a column's name stands for a person or their number, such as customer or patient_no."""
    return bool(_PERSON_NAME.fullmatch(column))


def names_a_personal_id(column: str) -> bool:
    """Say whether a column's name is that of a person's id, such as customer_id, and so not of an amount."""
    return bool(_PERSONAL_ID_NAME.fullmatch(column))


def may_identify_people(column: str) -> bool:
    """Say whether a column's name is that of a person, or of their name, email address or phone."""
    return names_a_person(column) or bool(_CONTACT_NAME.fullmatch(column))


def may_name_a_group(column: str) -> bool:
    """Say whether a column's name is that of an id or a number which rows may share, such as order_no."""
    return names_an_id(column) or bool(_NUMBER_NAME.fullmatch(column))


def names_an_id(column: str) -> bool:
    """Say whether a column's name ends in a word such as id or key, or stands for a person."""
    return bool(_ID_NAME.fullmatch(column)) or names_a_person(column)
