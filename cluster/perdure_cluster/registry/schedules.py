"""Where History puts each schedule's ScheduleListEntry, with every change to it, for Frontend to list."""

from perdure_cluster.keys import ROOT, encode_segment


def listing_key(namespace: str, schedule_id: str = "") -> bytes:
    """With no id, the prefix of the namespace's."""
    return ROOT + b"schedules/" + encode_segment(namespace) + b"/" + encode_segment(schedule_id)
