"""The key of a schedule's ScheduleListEntry. History writes the entry with each change, and Frontend lists it."""

from perdure_cluster.keys import ROOT, encode_segment


def listing_key(namespace: str, schedule_id: str = "") -> bytes:
    """Without a schedule id, returns the prefix of all the namespace's entries."""
    return ROOT + b"schedules/" + encode_segment(namespace) + b"/" + encode_segment(schedule_id)
