import perdure
from perdure_matching.partition import TaskPartition
from tests.support.processes import eventually


async def test_a_bug_in_taking_an_offer_is_logged(server, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("A bug in Matching.")

    monkeypatch.setattr(TaskPartition, "offer", broken)

    await perdure.Client(server.frontend).start("unserved", task_queue="q")

    await eventually(lambda: "A bug in Matching." in caplog.text, timeout=10)
