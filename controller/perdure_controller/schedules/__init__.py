"""Schedules, each run by the History host that owns the shard of its id."""

from perdure_controller.schedules.service import ScheduleService

__all__ = ["ScheduleService"]
