"""Normalises five-field cron expressions, as Temporal's cron workflows and Kubernetes' CronJobs read them."""

import re


def standard_fields(expression: str) -> list[str]:
    """Splits an expression into fields, normalised so that cronsim and a schedule's calendar interpret them alike.

    If both day fields are restricted, a date need match only one. A field with `*` or `*/1` is unrestricted.
    """
    fields = expression.replace("?", "*").split()
    if len(fields) == 5:
        fields[2] = _day_field(fields[2], 1, 31)
        # The range ends at 6, because other parsers also count Sunday as 7 and would extend a step to it.
        fields[4] = _day_field(fields[4], 0, 6)
    return fields


def cron_strings(cron: str) -> list[str]:
    """A CronJob matches the day of the month or the day of the week, and the engine both, so this may need two."""
    match standard_fields(cron):
        case [minute, hour, day, month, weekday] if "*" not in (day, weekday):
            return [f"{minute} {hour} {day} {month} *", f"{minute} {hour} * {month} {weekday}"]
        case fields:
            return [" ".join(fields)]


def _day_field(field: str, first: int, last: int) -> str:
    terms = field.split(",")
    if any(re.fullmatch(r"\*(/0*1)?", term) for term in terms):
        return "*"
    return ",".join(_with_end(term, first, last) for term in terms)


def _with_end(term: str, first: int, last: int) -> str:
    """Gives a step such as `*/2` or `1/2` an explicit range."""
    start, slash, step = term.partition("/")
    if not slash or "-" in start or (start.isdecimal() and int(start) > last):
        return term
    return f"{first if start == '*' else start}-{last}/{step}"
