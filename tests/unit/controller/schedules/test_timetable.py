from datetime import UTC, datetime, timedelta
from importlib.resources import files
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from temporalio.api.schedule.v1 import Range, ScheduleSpec

from perdure_controller.schedules.spec import canonical
from perdure_controller.schedules.timetable import Timetable
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.util.units import SECOND

NEW_YEAR = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp()) * SECOND
TOKYO = files("tzdata").joinpath("zoneinfo/Asia/Tokyo").read_bytes()
EVERY_SECOND = [{"interval": {"seconds": 1}}]
ALL_DAY = {"second": "*", "minute": "*", "hour": "*"}


def occurrences(spec, after=NEW_YEAR, seed="seed"):
    return Timetable(canonical(ScheduleSpec(**spec)), seed).after(after)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, []),
        ({"calendar": [{}]}, ["2026-01-02 00:00:00", "2026-01-03 00:00:00"]),
        ({"cron_string": ["@every 5h/30m"]}, ["2026-01-01 04:30:00", "2026-01-01 09:30:00"]),
        # A calendar takes both day fields: Friday the 13th.
        ({"cron_string": ["0 0 13 * fri"]}, ["2026-02-13 00:00:00", "2026-03-13 00:00:00"]),
        # Unlike a cron workflow's, a schedule's step runs on to Sunday, as on Temporal.
        ({"cron_string": ["0 0 * * 1/2"]}, ["2026-01-02 00:00:00", "2026-01-04 00:00:00"]),
        ({"cron_string": ["0 0 * * 7 # Sundays"]}, ["2026-01-04 00:00:00", "2026-01-11 00:00:00"]),
        ({"cron_string": ["5 4 3 2 January * 2099"]}, ["2099-01-02 03:04:05"]),
        ({"cron_string": ["0 0 29 2 *"]}, ["2028-02-29 00:00:00", "2032-02-29 00:00:00"]),
        ({"cron_string": ["0 0 30 2 *"]}, []),
        ({"structured_calendar": [{"second": [{"start": 1}]}]}, []),
        ({"cron_string": ["0 12 * * *", "0 12 1 * *"]}, ["2026-01-01 12:00:00", "2026-01-02 12:00:00"]),
        ({"calendar": [{}], "timezone_data": TOKYO}, ["2026-01-01 15:00:00", "2026-01-02 15:00:00"]),
        (
            {"interval": EVERY_SECOND, "start_time": datetime(2030, 1, 1), "end_time": datetime(2030, 1, 1)},
            ["2030-01-01 00:00:00"],
        ),
        (
            {"interval": EVERY_SECOND, "exclude_calendar": [{**ALL_DAY, "year": "2026"}]},
            ["2027-01-01 00:00:00", "2027-01-01 00:00:01"],
        ),
        (
            {"interval": EVERY_SECOND, "exclude_calendar": [{**ALL_DAY, "hour": "0-17"}, {"hour": "18"}]},
            ["2026-01-01 18:00:01", "2026-01-01 18:00:02"],
        ),
    ],
)
def test_first_times(spec, expected):
    found = [datetime.fromtimestamp(each.due / SECOND, UTC) for each in islice(occurrences(spec), 2)]
    assert [f"{each:%Y-%m-%d %H:%M:%S}" for each in found] == expected


@settings(deadline=None, max_examples=60, derandomize=True)
@given(
    change=st.sampled_from(
        [
            ("America/New_York", "2026-03-08"),
            ("America/New_York", "2026-11-01"),
            ("America/Santiago", "2026-09-06"),
            ("America/Santiago", "2026-04-05"),
            ("America/Havana", "2026-11-01"),
            ("Australia/Lord_Howe", "2026-10-04"),
            ("Europe/Paris", "2026-03-29"),
        ]
    ),
    hours=st.sets(st.sampled_from([23, 0, 1, 2, 3]), min_size=1),
    minutes=st.sets(st.sampled_from([0, 15, 30, 45]), min_size=1),
    excluded_weekday=st.sampled_from([0, 3, 6]),
)
def test_times_around_a_clock_change_are_those_that_the_clock_shows(change, hours, minutes, excluded_weekday):
    zone, day = change
    start = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=2)
    quarters = [(start + timedelta(minutes=15 * n)).astimezone(ZoneInfo(zone)) for n in range(1, 96 * 6)]
    expected = [
        each.timestamp()
        for each in quarters
        if each.hour in hours and each.minute in minutes and each.isoweekday() % 7 != excluded_weekday
    ]
    spec = {
        "calendar": [{"hour": ",".join(map(str, hours)), "minute": ",".join(map(str, minutes))}],
        "exclude_calendar": [{**ALL_DAY, "day_of_week": str(excluded_weekday)}],
        "timezone_name": zone,
    }
    found = islice(occurrences(spec, int(start.timestamp()) * SECOND), len(expected))
    assert [each.due / SECOND for each in found] == expected


@pytest.mark.parametrize(
    ("zone", "cron", "day", "expected"),
    [
        ("Europe/Paris", "30 2 * * *", "2027-10-31", ["01:30"]),
        ("Europe/London", "30 1 * * *", "2027-10-31", ["01:30"]),
        ("Australia/Sydney", "30 2 * * *", "2027-04-03", ["16:30"]),
        ("Europe/Paris", "0 1-3 * * *", "2027-10-31", ["00:00", "02:00"]),
        ("Australia/Lord_Howe", "45 1 * * *", "2027-04-03", ["15:15"]),
        ("America/New_York", "30 1 * * *", "2027-11-07", ["05:30", "06:30"]),
        ("Europe/Paris", "30 2 * * *", "2027-03-28", []),
        # Temporal's server 1.32 lists the times above. For those below, it lists one that is not in the spec.
        ("Europe/Paris", "*/20 1,2 * * *", "2027-10-31", ["00:00", "01:20", "01:40"]),
        ("Europe/Paris", "0,30 10 2 * * * *", "2027-10-31", ["01:10", "01:10"]),
        ("Europe/London", "0 0 * * *", "2027-10-31", []),
    ],
)
def test_a_repeated_hour_runs_as_on_temporal(zone, cron, day, expected):
    """The times are in UTC."""
    midnight = int(datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()) * SECOND
    found = islice(occurrences({"cron_string": [cron], "timezone_name": zone}, midnight - 1), 10)
    times = [datetime.fromtimestamp(each.due / SECOND, UTC) for each in found]
    assert [f"{each:%H:%M}" for each in times if each.hour < 20 and str(each.date()) == day] == expected


def test_jitter_repeats_differs_between_schedules_and_keeps_the_order():
    spec = {"interval": [{"interval": {"seconds": 60}}], "jitter": {"seconds": 3600}}
    found = list(islice(occurrences(spec), 200))
    assert found == list(islice(occurrences(spec), 200))
    assert found != list(islice(occurrences(spec, seed="other"), 200))
    assert all(one.nominal <= one.due < following.nominal for one, following in pairwise(found))
    assert max(each.due - each.nominal for each in found) > 50 * SECOND


def test_a_search_in_which_every_time_is_excluded_comes_up_for_air():
    first = next(occurrences({"cron_string": ["@every 2s"], "exclude_calendar": [{**ALL_DAY, "second": "*/2"}]}))
    assert first.is_checkpoint
    assert NEW_YEAR < first.nominal < NEW_YEAR + 86_400 * SECOND


def test_strings_become_structured_calendars():
    spec = canonical(ScheduleSpec(cron_string=["CRON_TZ=Europe/Paris 5/20 1,3-4 * mar-MAY 5-7 # note"]))
    (calendar,) = spec.structured_calendar
    assert (spec.timezone_name, calendar.comment, spec.cron_string, calendar.year) == ("Europe/Paris", "note", [], [])
    assert calendar.minute == [Range(start=5, end=59, step=20)]
    assert calendar.hour == [Range(start=1, end=1, step=1), Range(start=3, end=4, step=1)]
    assert calendar.month == [Range(start=3, end=5, step=1)]
    assert calendar.day_of_week == [Range(start=0, end=0, step=1), Range(start=5, end=6, step=1)]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"cron_string": ["* * *"]}, "5 to 7 fields"),
        ({"cron_string": ["60 * * * *"]}, "'60' in minute"),
        ({"cron_string": ["*/0 * * * *"]}, "in minute"),
        ({"cron_string": ["* 5-3 * * *"]}, "ends before it starts"),
        ({"cron_string": ["TZ=UTC @daily", "@hourly"]}, "different time zones"),
        ({"cron_string": ["TZ=UTC @daily"], "timezone_name": "Asia/Tokyo"}, "different time zones"),
        ({"structured_calendar": [{"month": [{"start": 0}]}]}, "month"),
        ({"exclude_structured_calendar": [{"year": [{"start": 2000, "end": 2**31 - 1}]}]}, "year"),
        ({"interval": [{"interval": {"nanos": 5}}]}, "shorter than a second"),
        ({"interval": [{"interval": {"seconds": 5}, "phase": {"seconds": 5}}]}, "offset"),
        ({"interval": EVERY_SECOND * 101}, "more than 100"),
        ({"jitter": {"seconds": -1}}, "jitter"),
        ({"timezone_name": "Nowhere"}, "Nowhere"),
        ({"timezone_data": b"nonsense"}, "TZif"),
        ({"timezone_data": TOKYO[:-1]}, "TZif"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, cause):
    with pytest.raises(InvalidArgument, match=cause):
        canonical(ScheduleSpec(**spec))
