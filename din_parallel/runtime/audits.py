"""When the ranks' variables are next compared."""

_FIRST_AFTER_STEPS = 10
_LEAST_SECONDS_BETWEEN = 10.0
_MOST_OF_THE_TIME = 0.005


class AuditSchedule:
    """Times may come from any one clock."""

    def __init__(self) -> None:
        self._steps = 0
        self._next = 0.0

    def is_due_after_step(self, now: float) -> bool:
        self._steps += 1
        return self._steps >= _FIRST_AFTER_STEPS and now >= self._next

    def audited(self, began: float, ended: float) -> None:
        self._next = began + max((ended - began) / _MOST_OF_THE_TIME, _LEAST_SECONDS_BETWEEN)
