from datetime import UTC, datetime

import pytest

from perdure_controller.machine.cron import next_cron_time
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.util.units import SECOND


def times(expression, after, count):
    """In UTC, without the year."""
    position = int(datetime.fromisoformat(after).replace(tzinfo=UTC).timestamp()) * SECOND
    found = []
    for _ in range(count):
        position = next_cron_time(expression, position)
        found.append(f"{datetime.fromtimestamp(position // SECOND, UTC):%m-%d %H:%M}")
    return found


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        ("*/20 * * * *", "2026-01-01 00:20", ["01-01 00:40", "01-01 01:00"]),
        ("@weekly", "2026-01-01", ["01-04 00:00", "01-11 00:00"]),
        ("@every 1h30m", "2026-01-01 00:07", ["01-01 01:37", "01-01 03:07"]),
        ("0 9 ? * mon-tue", "2026-01-01", ["01-05 09:00", "01-06 09:00"]),
        # With both day fields, either suffices.
        ("0 0 3 * MON", "2026-01-01", ["01-03 00:00", "01-05 00:00"]),
        ("0 0 */10 * MON", "2026-01-01", ["01-05 00:00", "01-11 00:00"]),
        ("0 0 3,* * MON", "2026-01-01", ["01-05 00:00", "01-12 00:00"]),
        ("0 0 3 * MON,*/1", "2026-01-01", ["01-03 00:00", "02-03 00:00"]),
        # A step in the weekdays ends at Saturday, the 3rd.
        ("0 0 * * 1/2", "2026-01-01", ["01-02 00:00", "01-05 00:00", "01-07 00:00"]),
        ("0 0 * * tue,THU/3", "2026-01-01", ["01-06 00:00", "01-08 00:00", "01-13 00:00"]),
        ("0 0 * * 5/1", "2026-01-01", ["01-02 00:00", "01-03 00:00", "01-09 00:00"]),
        ("CRON_TZ=Asia/Kolkata 0 9 * * *", "2026-01-01", ["01-01 03:30"]),
        # 02:30 does not exist on 8 March, and 01:30 comes twice on 1 November.
        ("TZ=America/New_York 30 2 * * *", "2026-03-07", ["03-07 07:30", "03-09 06:30"]),
        ("TZ=America/New_York 30 1 * * *", "2026-11-01", ["11-01 05:30", "11-01 06:30", "11-02 06:30"]),
        ("TZ=America/New_York */30 * * * *", "2026-11-01 05:15", ["11-01 05:30", "11-01 06:00", "11-01 06:30"]),
        ("TZ=Europe/Paris 30 2 * * *", "2026-10-25", ["10-25 00:30", "10-25 01:30", "10-26 01:30"]),
        # This clock changes by half an hour.
        ("TZ=Australia/Lord_Howe 0 3 * * *", "2026-10-03", ["10-03 16:00", "10-04 16:00"]),
    ],
)
def test_next_times(expression, after, expected):
    assert times(expression, after, len(expected)) == expected


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("* * * *", "five fields"),
        ("* * * * * *", "five fields"),
        ("61 * * * *", "minute"),
        ("0 0 30 2 *", "day-of-month"),
        ("@every soon", "duration"),
        ("CRON_TZ=Mars/Olympus * * * * *", "time zone"),
        ("CRON_TZ=America * * * * *", "time zone"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, cause):
    with pytest.raises(InvalidArgument, match=cause):
        next_cron_time(expression, 0)
