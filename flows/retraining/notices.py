"""What a person is told of a night. A reason may quote a row, so a notice is made of names and figures alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.figures import figure
from shardfit.promotion.decay import has_decayed, is_stale
from shardfit.promotion.limits import MOST_SHOWN
from shardfit.storage.registry.entries import Decision, Undecided
from shardfit.storage.registry.registry import Registry


@dataclass(frozen=True)
class News:
    """One thing to tell: a few words for the subject, and a sentence for the body."""

    headline: str
    text: str


def news_of(config: Config, registry: Registry | None, began: datetime, error: Exception | None) -> list[News]:
    """List what there is to tell of the night that `began` then. `registry` is None if the store cannot be read."""
    nights = [night for night in registry.nights if night.at >= began] if registry else []
    night = nights[-1] if nights else None
    news = list(_trouble(night, error))
    if isinstance(night, Decision):
        news += _of_a_decision(night)
    if registry and (number := registry.champion_number):
        promotion = registry.promotions[number]
        if is_stale(promotion, config.retrain, datetime.now(UTC)):
            text = (
                f"Version {number} was promoted on {promotion.at:%Y-%m-%d at %H:%M} UTC, and retrain.stale_after is "
                f"{config.retrain.stale_after}."
            )
            news.append(News("the champion is stale", text))
    return news


def _trouble(night: Decision | Undecided | None, error: Exception | None) -> Iterator[News]:
    """Tell of a night that ended in an error, without its message."""
    if error is None:
        return
    if not isinstance(error, InputError):
        yield News("the night failed", f"The retrain failed with {type(error).__name__}.")
        return
    text = "The retrain stopped at its data or its settings."
    if isinstance(night, Undecided) and night.findings:
        columns = list(dict.fromkeys(column.strip() for _, column in night.findings))
        text = f"The data checks stopped the retrain, at {listed(columns, MOST_SHOWN)}."
    yield News("the night stopped", text)


def _of_a_decision(decision: Decision) -> Iterator[News]:
    """Tell of a challenger that is held, and of a champion that has decayed."""
    if decision.outcome == "held":
        yield News("a challenger waits for approval", "A challenger is held. `shardfit approve` promotes it.")
    for task, found in decision.champion_on_new_rows.items():
        if has_decayed(found):
            text = (
                f"On {task!r} version {decision.against} has a loss of {figure(found.metrics['loss'])} on "
                f"{found.rows:,} new rows, against {figure(found.promised['loss'])} on its own dev rows."
            )
            yield News("the champion has decayed", text)
