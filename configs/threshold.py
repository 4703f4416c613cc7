"""A task's `threshold`: a probability, or a goal for which one is chosen on the dev rows."""

from typing import Annotated, Any

from pydantic import BeforeValidator


def _is_number(given: Any) -> bool:
    return isinstance(given, int | float) and not isinstance(given, bool)


def _check(given: Any) -> Any:
    """Refuse anything but a probability, f1, or one least precision or recall."""
    if isinstance(given, dict) and list(given) in (["precision"], ["recall"]):
        is_valid = all(_is_number(least) and 0 < least <= 1 for least in given.values())
    else:
        is_valid = given == "f1" or (_is_number(given) and 0 < given < 1)
    if not is_valid:
        raise ValueError(
            "Give a probability between 0 and 1, f1, or one goal such as {precision: 0.8} or {recall: 0.9}"
        )
    return given


Threshold = Annotated[float | str | dict[str, float], BeforeValidator(_check)]
