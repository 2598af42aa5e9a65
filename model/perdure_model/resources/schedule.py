"""WorkflowSchedule: runs of a workflow at set times."""

import re
from datetime import datetime
from typing import Annotated, ClassVar, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, field_validator, model_validator

from perdure_model.base import Duration, Model
from perdure_model.resources import schedule_condition
from perdure_model.resources.common import Name, Status, Tags, Time, ValidationRule, exactly_one
from perdure_model.resources.execution import RunSpec
from perdure_protocol.util.go_duration import parse_go_duration
from perdure_protocol.util.units import SECOND

_NAMED_TIMES = ("@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly")


def _is_cron(cron: str) -> str:
    if cron in _NAMED_TIMES:
        return cron
    if len(cron.split()) != 5:
        raise ValueError("it needs five fields: minute, hour, day of month, month and day of week")
    if re.search(r"#|(?<![a-z])[lw]+(?![a-z])", cron.lower()):
        raise ValueError(f"{cron!r:.80}: L, W and # are not supported")
    try:
        CronSim(cron.replace("?", "*"), datetime.min)
    except CronSimError as error:
        raise ValueError(f"{cron!r:.80}: {str(error).lower()}") from None
    return cron


Cron = Annotated[Name, AfterValidator(_is_cron)]


class Template(Model):
    """The WorkflowExecution to create each time."""

    metadata: Tags = Field(default_factory=Tags)
    """Its labels and annotations."""
    spec: RunSpec
    """What to run."""


class ScheduleSpec(Model):
    """What to run, and when."""

    RULES: ClassVar[list[ValidationRule]] = [
        ValidationRule(
            "[has(self.cron), has(self.crons), has(self.every)].exists_one(given, given)",
            "set exactly one of cron, crons and every",
        )
    ]

    cron: Cron | None = None
    """When to run, as in a CronJob: five fields, such as "0 2 * * *", or a name such as @daily."""
    crons: list[Cron] | None = Field(default=None, min_length=1, max_length=50)
    """Several lines like `cron`. A time that more than one of them matches runs once."""
    every: Duration | None = None
    """Run at each multiple of this time, which is a whole number of seconds."""
    time_zone: Name = "UTC"
    """The time zone of `cron` and `crons`, such as Europe/Paris."""
    when: str | None = Field(default=None, max_length=schedule_condition.MAX_LENGTH)
    """A time starts a run only if this expression holds, as in ${schedule.failed < 3}."""
    jitter: Duration | None = None
    """Delay each run by a random time, up to this."""
    overlap_policy: Literal["Skip", "BufferOne", "BufferAll", "CancelOther", "TerminateOther", "AllowAll"] = "Skip"
    """What to do when a run is due and the last is still open."""
    catchup_window: Duration | None = None
    """Skip a run that an outage has made later than this. The default is a year."""
    suspend: bool = False
    """Start no more runs. Open ones continue."""
    successful_history_limit: int = Field(default=3, ge=0)
    """How many WorkflowExecutions that succeeded to keep."""
    failed_history_limit: int = Field(default=1, ge=0)
    """How many WorkflowExecutions that failed to keep."""
    template: Template
    """The WorkflowExecution to create each time."""

    @field_validator("cron", mode="before")
    @classmethod
    def _is_one_line(cls, cron: object) -> object:
        if isinstance(cron, list):
            raise ValueError("it takes one line; for a list of them, use crons")
        return cron

    @field_validator("when")
    @classmethod
    def _is_condition(cls, when: str) -> str:
        schedule_condition.Condition.parse(when)
        return when

    @field_validator("every")
    @classmethod
    def _is_whole_seconds(cls, every: Duration) -> Duration:
        # In exact nanoseconds: as a float, 1.1h is a little over 3960 seconds.
        nanoseconds = parse_go_duration(every)
        if not nanoseconds or nanoseconds % SECOND:
            raise ValueError(f"{every} is not a whole number of seconds, from 1s")
        return every

    @field_validator("time_zone")
    @classmethod
    def _is_zone(cls, zone: str) -> str:
        try:
            ZoneInfo(zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{zone!r:.80} is not a time zone such as Europe/Paris") from None
        return zone

    @model_validator(mode="after")
    def _has_one_timing(self) -> Self:
        exactly_one(self, "cron", "crons", "every")
        return self


class ScheduleStatus(Status):
    """What has run, and what is next. The conditions are Ready and Stalled."""

    last_schedule_time: Time | None = None
    """When the latest run was due."""
    last_execution: str | None = None
    """The name of that run's WorkflowExecution."""
    next_schedule_time: Time | None = None
    """When the next run is due."""
    started_runs: int = 0
    """How many runs it has started."""
    skipped_runs: int = 0
    """How many runs it has skipped, because the last was still open or they were too late."""
