"""Where History puts each schedule's ScheduleListEntry, with every change to it, for Frontend to list."""

from perdure_cluster.keys import ROOT, segment


def listing_key(namespace: str, schedule_id: str = "") -> bytes:
    """With no id, the prefix of the namespace's."""
    return ROOT + b"schedules/" + segment(namespace) + b"/" + segment(schedule_id)
