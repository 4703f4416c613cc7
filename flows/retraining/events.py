"""Each decision's event is sent at least once: the registry's log says which ones are still owed."""

from shardfit.flows.runtime.run_page import RunPage
from shardfit.storage.registry.entries import Announcement
from shardfit.storage.registry.registry import Registry


def send_owed_events(registry: Registry, page: RunPage) -> None:
    """Send a Prefect event for each decision that has had none, and log it as sent.

    That is tonight's decision, and that of any night which was killed just after its commit.
    """
    if not page.is_seen:
        return
    for decision in registry.unannounced():
        champion = decision.version or decision.against
        on_new_rows = {
            task: {"rows": each.rows, **each.metrics} for task, each in decision.champion_on_new_rows.items()
        }
        page.emit(
            decision.outcome,
            # With the same id, the server takes an event that is sent twice for one.
            event_id=decision.event,
            reason=decision.reason,
            version=champion,
            model=champion and str(registry.folder_of(champion)),
            run=decision.run,
            challenger={task: found.metrics for task, found in decision.challenger.items()},
            champion={task: found.metrics for task, found in decision.champion.items()},
            champion_on_new_rows=on_new_rows or None,
            row_changes={task: each.model_dump() for task, each in decision.row_changes.items()} or None,
        )
        registry.note(Announcement(event=decision.event))
