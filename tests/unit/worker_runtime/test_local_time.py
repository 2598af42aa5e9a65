"""Time zones in workflow code."""

import asyncio
import time
import zoneinfo
from datetime import UTC, date, datetime
from importlib.resources import files
from pathlib import Path

import dateutil.tz
import pytest

import perdure
from tests.support.histories import START_TIME, Recorder

FORMAT_1_HISTORIES = Path(__file__).parent / "local_time_histories"
# Paris shows 02:30 at the first two. The last is under rules that have since changed.
MOMENTS = [1_824_942_600, 1_824_946_200, START_TIME + 0.5, START_TIME + 180 * 86_400, 812_900_000]


@pytest.fixture
def set_zone(monkeypatch):
    def set_zone(setting):
        monkeypatch.setenv("TZ", setting)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


def convert(seconds):
    naive, fields = datetime.fromtimestamp(seconds), time.localtime(seconds)
    aware = datetime.fromtimestamp(seconds, UTC)
    return [
        *(repr(naive), naive.timestamp(), str(date.fromtimestamp(seconds))),
        *(repr(naive.astimezone()), repr(naive.astimezone(UTC)), repr(aware.astimezone())),
        *(list(fields), time.strftime("%H %z %Z %s %%s", fields), time.ctime(seconds), time.mktime(fields)),
        time.mktime((fields.tm_year, 19, 40, 12, 0, 0, 0, 0, -1)),
        time.mktime((fields.tm_year, 7, 1, 12, 0, 0, 0, 0, 0)),
    ]


def read_now():
    return [str(datetime.now()), str(datetime.today()), str(date.today()), time.strftime("%c %Z"), time.asctime()]


@pytest.mark.parametrize(
    "zone",
    [
        "Europe/Paris",
        ":America/St_Johns",
        str(files("tzdata") / "zoneinfo/Australia/Lord_Howe"),
        "AAA-1BBB,M3.5.0,M10.5.0/3",
        "ELSEWHERE-11:07",
        "",
    ],
)
def test_local_time_is_the_first_workers_on_every_worker(zone, set_zone):
    seen = []

    @perdure.workflow
    async def local():
        seen.append(([convert(each) for each in MOMENTS], read_now()))

    set_zone(zone)
    with Recorder(local) as run:
        run.task()
    conversions, now = seen[0]
    assert conversions == [convert(each) for each in MOMENTS]
    assert now[0] == str(datetime.fromtimestamp(START_TIME + 0.123456))
    set_zone("Pacific/Pago_Pago")
    perdure.check_replay(run.history, [local])
    assert seen[1] == seen[0]


def test_a_run_keeps_its_zone_in_new_tasks_and_records_it_once(set_zone):
    @perdure.workflow
    async def local():
        first = datetime.now()
        await asyncio.sleep(3600)
        return [first.hour, datetime.now().hour]

    set_zone("Asia/Tokyo")
    with Recorder(local) as run:
        assert run.task() == ["marker_recorded", "timer 3600"]
        set_zone("America/Lima")
        assert run.fire().task() == ["completed"]
        assert run.result == [17, 18]


@perdure.workflow
async def by_the_hour():
    await perdure.activity_named(f"at-{datetime.now():%H}")()


@pytest.mark.parametrize(
    ("history", "zone"), [("tokyo", "Asia/Tokyo"), ("tokyo", "Europe/Paris"), ("paris", "Europe/Paris")]
)
def test_a_format_1_history_replays(history, zone, set_zone):
    set_zone(zone)
    perdure.check_replay((FORMAT_1_HISTORIES / f"{history}.json").read_text(), [by_the_hour])


def test_a_format_1_history_with_summer_time_needs_its_zone(set_zone):
    set_zone("Asia/Tokyo")
    with pytest.raises(perdure.ForbiddenInWorkflow, match=r"offsets, \+1 and \+2 hours.*same TZ"):
        perdure.check_replay((FORMAT_1_HISTORIES / "paris.json").read_text(), [by_the_hour])


@pytest.mark.parametrize("load", [zoneinfo.ZoneInfo.no_cache, dateutil.tz.gettz.nocache])
def test_a_zone_may_be_loaded_in_a_workflow_and_records_nothing(load):
    @perdure.workflow
    async def elsewhere():
        return datetime.now(load("Asia/Kathmandu")).strftime("%H:%M %z")

    with Recorder(elsewhere) as run:
        assert run.task() == ["completed"]
        assert run.result == "13:45 +0545"


def test_a_zone_file_may_not_be_written(tmp_path):
    (tmp_path / "zoneinfo").mkdir()

    @perdure.workflow
    async def writer():
        open(f"{tmp_path}/zoneinfo/Mine", "w").close()

    with Recorder(writer) as run, pytest.raises(perdure.ForbiddenInWorkflow, match="use files"):
        run.task()
