"""How long a job may take before it counts as hung."""

_FIRST_SECONDS = 2 * 3600.0
_LEAST_SECONDS = 300.0
_MOST_BY_DOUBLING = 8 * 3600.0
_TIMES_THE_SLOWEST = 10


class Deadlines:
    """The time limit for each kind of job.

    Unless it is `fixed`, it follows the slowest job of that kind, so that a slow worker still gets through.
    """

    def __init__(self, fixed: float | None) -> None:
        self._fixed = fixed
        self._allowed: dict[object, float] = {}

    def of(self, kind: object) -> float:
        """Return the seconds that the next job of this kind may take."""
        return self._fixed or self._allowed.get(kind, _FIRST_SECONDS)

    def met(self, kind: object, seconds: float) -> None:
        """Note that a job finished in these seconds, and allow later ones a multiple of that."""
        self._allowed[kind] = max(self._allowed.get(kind, _LEAST_SECONDS), round(_TIMES_THE_SLOWEST * seconds))

    def missed(self, kind: object, deadline: float) -> None:
        """Note that a job was ended at this deadline, and allow the next one twice as long."""
        self._allowed[kind] = max(self._allowed.get(kind, 0.0), min(2 * deadline, _MOST_BY_DOUBLING))
