"""Each undocumented name of Prefect's still does what shardfit needs of it."""

import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from prefect import Flow
from prefect.concurrency import _leases
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.task_runners import ThreadPoolTaskRunner

import shardfit
from shardfit.flows.runtime.prefect_internals import flush_events, next_cron_time, thread_limit, without_events


def test_a_runner_tells_its_threads():
    assert thread_limit(ThreadPoolTaskRunner(max_workers=3)) == 3
    assert thread_limit(ThreadPoolTaskRunner()) == sys.maxsize


def test_events_are_dropped_only_for_a_while(prefect_url):
    resource = {"prefect.resource.id": "shardfit.test"}
    with without_events():
        assert emit_event("shardfit.test", resource) is None
    assert emit_event("shardfit.test", resource) is not None
    flush_events()


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_lost_slot_ends_only_the_flows_of_others(is_ours, monkeypatch):
    ours = shardfit.train
    flow = ours if is_ours else Flow(lambda: None, name="theirs")
    monkeypatch.setattr(FlowRunContext, "get", lambda: SimpleNamespace(flow=flow))
    scope = Mock()
    _leases._handle_lease_renewal_failure(OSError(), "lease", True, False, scope)
    assert scope.cancel.called != is_ours


def test_the_next_time_of_a_cron_schedule():
    due = next_cron_time("0 2 * * *", "UTC")
    assert (due.hour, due.minute) == (2, 0)
    assert timedelta(minutes=-1) < due - datetime.now(UTC) <= timedelta(days=1)
    with pytest.raises(ValueError):
        next_cron_time("0 2 30 2 *", "UTC")
