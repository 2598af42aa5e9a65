"""A module that a worker's child process can import."""

import os
import signal
import subprocess
import threading
from pathlib import Path

import perdure


@perdure.activity(process=True, retry=perdure.RetryPolicy(initial_interval=0.01, non_retryable_errors=[OSError]))
def in_process(action: str, *, file: str = "") -> int:
    if action == "crash" and perdure.activity_info().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "terminate" and perdure.activity_info().attempt == 1:
        signal.raise_signal(signal.SIGTERM)
    if action == "stop a child":
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            child.terminate()
        return child.returncode
    if action == "raise":
        raise FileNotFoundError("No such scan")
    if action == "hang":
        Path(file).write_text(str(os.getpid()))
        threading.Event().wait()
    return os.getpid()


@perdure.workflow
async def using_a_core(action: str, file: str = "") -> int:
    return await in_process(action, file=file)
