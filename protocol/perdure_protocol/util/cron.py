"""Five-field cron expressions, as Temporal's cron workflows and Kubernetes' CronJobs read them."""

import re


def standard_fields(expression: str) -> list[str]:
    """The fields, rewritten so that cronsim and a schedule's calendar take them to mean the same.

    Either day field suffices unless one is a plain star, so a day field comes back as `*` exactly if it counts as one.
    """
    fields = expression.replace("?", "*").split()
    if len(fields) == 5:
        fields[2] = _day_field(fields[2], 1, 31)
        # Other readers count Sunday as 7 too, and so would run a step on to it.
        fields[4] = _day_field(fields[4], 0, 6)
    return fields


def _day_field(field: str, first: int, last: int) -> str:
    terms = field.split(",")
    if any(re.fullmatch(r"\*(/0*1)?", term) for term in terms):
        return "*"
    return ",".join(_with_end(term, first, last) for term in terms)


def _with_end(term: str, first: int, last: int) -> str:
    """Gives a step such as `*/2` or `1/2` its range."""
    start, slash, step = term.partition("/")
    if not slash or "-" in start or (start.isdecimal() and int(start) > last):
        return term
    return f"{first if start == '*' else start}-{last}/{step}"
