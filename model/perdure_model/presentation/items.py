"""The words for what a stream holds."""


def retry_text(activity_id: str | None, since: int) -> str:
    retried = f"Activity {activity_id}" if activity_id else "The run"
    return f"{retried} is retried. Discard its items from offset {since}."
