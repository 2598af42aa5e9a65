"""Someone who can write to the store or the archive, and has no key, changes a run."""

import pytest

from perdure_cluster.store.interface import Delete, Put
from perdure_controller.storage import values
from perdure_protocol.errors import FailedPrecondition
from tests.integration import workflows as w
from tests.integration.harness import finished, start, until, until_events


@pytest.fixture
def keys(tmp_path):
    folder = tmp_path / "keys"
    folder.mkdir()
    (folder / "1").write_text("the first key, of at least 32 bytes\n")
    return folder


async def waiting_run(client, id="run"):
    handle = await start(client, w.collect, 4, id=id)
    for count, word in enumerate(["alpha", "bravo", "delta"], 1):
        await handle.signal(w.message, word)
        await until_events(handle, "ACTIVITY_TASK_COMPLETED", count)
    return handle


def edited(bodies):
    return [body.replace(b"bravo", b"bribe") for body in bodies]


def dropped(bodies):
    return [None if index == 2 else body for index, body in enumerate(bodies)]


def reordered(bodies):
    return [bodies[0], bodies[2], bodies[1], *bodies[3:]]


def last_dropped(bodies):
    return [*bodies[:-1], None]


def garbled(bodies):
    return [bodies[0], b"\xff\xff", *bodies[2:]]


TAMPERINGS = [edited, dropped, reordered, last_dropped, garbled]


async def records_of(harness, id):
    """Each record with events, and the key that holds it."""
    stored = await harness.keys(f"/{id}/", "/events/")
    return [(key, body) for key, value in stored.items() for body in values.inline_records(value)]


async def tamper(harness, change):
    records = await records_of(harness, "run")
    changed = {key: [] for key, _ in records}
    for (key, _), body in zip(records, change([body for _, body in records]), strict=True):
        changed[key] += [body] if body else []
    writes = [Put(key, values.pack(bodies)) if bodies else Delete(key) for key, bodies in changed.items()]
    await harness.server.store.commit(writes)


def repacked(value, change):
    return values.pack(filter(None, change(values.unpack(value))))


@pytest.mark.parametrize("resting", [False, True], ids=["active", "resting"])
@pytest.mark.parametrize("change", TAMPERINGS)
async def test_a_tampered_run_stops_with_the_reason_and_the_evidence_is_kept(
    harness, keys, change, resting, monkeypatch
):
    monkeypatch.setattr("perdure_controller.queues.eviction._IDLE_SECONDS", 0.05 if resting else 600)
    client = await harness.start(signing_keys=keys)
    handle = await waiting_run(client)
    if resting:
        await harness.until_gone("/active/")
    await harness.start(signing_keys=keys, worker=False)
    intact = await handle.verify()
    assert (intact.fault, intact.unsigned_records) == ("", 0)
    assert intact.signed_records > 3

    await tamper(harness, change)
    evidence = await harness.keys("/run/", "/runs/")
    await harness.start(signing_keys=keys)

    assert (await handle.verify()).fault
    assert "cannot be trusted" in str((await handle.describe()).stalled)
    with pytest.raises(FailedPrecondition, match="cannot be trusted"):
        await handle.signal(w.message, "more")
    with pytest.raises(FailedPrecondition, match="damaged"):
        await handle.purge()
    assert await (await start(client, w.steps, 1)).result() == [0]
    assert await harness.keys("/run/", "/runs/") == evidence

    assert await handle.purge(force=True) == 1
    assert not await harness.keys("/run/")


async def test_a_worker_is_never_given_a_tampered_history(harness, keys, monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.eviction._IDLE_SECONDS", 0.05)
    client = await harness.start(signing_keys=keys)
    handle = await waiting_run(client)
    await harness.until_gone("/active/")
    await tamper(harness, edited)
    await harness.start(signing_keys=keys)
    w.performed.clear()

    # Its snapshot is intact, so the edit is met only when the history is read for the worker.
    await handle.signal(w.message, "more")
    assert "does not match its signature" in str((await until(handle, lambda now: now.stalled)).stalled)
    assert not w.performed


@pytest.mark.usefixtures("no_database")
async def test_another_runs_records_do_not_pass(harness, keys):
    client = await harness.start(signing_keys=keys)
    handle, _ = [await finished(client, w.steps, 0, id=id) for id in ("run", "twin")]
    theirs = [body for _, body in await records_of(harness, "twin")]
    await tamper(harness, lambda ours: [theirs[0], *ours[1:]])
    assert "does not match its signature" in (await handle.verify()).fault


@pytest.mark.parametrize("change", TAMPERINGS)
@pytest.mark.usefixtures("no_database")
async def test_the_chain_outlasts_packing_and_archiving(harness, keys, change, tmp_path):
    settings = {"signing_keys": keys, "archive": str(tmp_path / "archive")}
    client = await harness.start(**settings)
    handle = await waiting_run(client)
    await handle.signal(w.message, "echo")
    await handle.result()
    intact = await handle.verify()
    assert intact.signed_records and not intact.fault

    async def verified():
        await harness.start(**settings, worker=False)
        return await handle.verify()

    await harness.until_packed("run")
    assert await verified() == intact
    ((key, pack),) = (await harness.keys("/run/", "/events/")).items()
    await harness.server.store.commit([Put(key, repacked(pack, change))])
    assert (await verified()).fault

    await harness.server.store.commit([Put(key, pack)])
    await harness.start(**settings, worker=False)
    harness.skip(8 * 86_400)
    await harness.until_gone("/run/")
    assert await verified() == intact
    (file,) = tmp_path.glob("archive/**/history")
    file.write_bytes(repacked(file.read_bytes(), change))
    assert (await verified()).fault


async def test_keys_rotate_in_the_middle_of_a_run(harness, keys):
    client = await harness.start(signing_keys=keys)
    handle = await waiting_run(client)
    (keys / "2").write_text("the second key, of at least 32 bytes")
    await harness.start(signing_keys=keys)
    await handle.signal(w.message, "echo")
    await handle.result()
    newer = await finished(client, w.steps, 1)
    assert not (await handle.verify()).fault

    (keys / "1").unlink()
    await harness.start(signing_keys=keys)
    assert "signed with a key that is not in" in (await handle.verify()).fault
    assert not (await newer.verify()).fault


async def test_unsigned_runs_are_taken_only_on_request_and_signed_from_then_on(harness, keys):
    handle = await waiting_run(await harness.start())
    await harness.start(signing_keys=keys)
    assert "--accept-unsigned" in (await handle.verify()).fault

    await harness.start(signing_keys=keys, accept_unsigned=True)
    await handle.signal(w.message, "echo")
    assert await handle.result() == ["alpha", "bravo", "delta", "echo"]
    found = await handle.verify()
    assert found.signed_records and found.unsigned_records and not found.fault


async def test_a_short_key_stops_the_server(harness, keys):
    (keys / "2").write_text("short")
    with pytest.raises(FailedPrecondition, match="at least 32 bytes"):
        await harness.start(signing_keys=keys)
