"""Outliving the slot that a deployment's concurrency limit gave a run.

Prefect's server keeps that slot's lease in memory, and a run that cannot renew it is ended. So a restart of the
server would end every such run within minutes. Prefect has no setting for this, though it has the gentler path.
"""

from functools import wraps
from typing import Any

from prefect import Flow
from prefect.concurrency import _leases
from prefect.context import FlowRunContext


def outlive_lost_slots(kind: type[Flow[Any, Any]]) -> None:
    """Runs of such flows then go on with a warning. The server still frees their slot when they end."""
    if not (handle := getattr(_leases, "_handle_lease_renewal_failure", None)):
        return

    @wraps(handle)
    def gently(error: BaseException, lease: object, is_fatal: bool, *rest: Any, **options: Any) -> None:
        context = FlowRunContext.get()
        handle(error, lease, is_fatal and not (context and isinstance(context.flow, kind)), *rest, **options)

    _leases._handle_lease_renewal_failure = gently  # type: ignore[assignment]
