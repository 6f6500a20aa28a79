"""How many events an attempt's steps make."""

import pytest

from phalanx.agent.control.step_log import StepLog
from phalanx.record.steps import Steps


@pytest.mark.parametrize("step_seconds", [1, 30, 3600])
def test_a_day_of_steps_makes_few_events_and_a_hang_is_noted(step_seconds):
    events = []
    log = StepLog(lambda _, **details: events.append(details))
    log.heard(Steps("collective", -5, -4))
    for now in range(86400 + 4 * step_seconds + 1):
        if now <= 86400 and now % step_seconds == 0:
            log.heard(Steps("optimizer", 0, now))
        log.advance(now)
    assert len(events) < 100
    assert events[-1] == {"sign": "optimizer", "first": 0, "last": 86400, "ongoing": False}
