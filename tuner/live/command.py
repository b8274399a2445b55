"""Starts a command under `tuner run`. Every start waits for this, so it imports next to nothing."""

import os
import signal
from typing import NoReturn

RUN_VARIABLE = "TUNER_RUN_ID"
"""It marks the processes under the command, and makes the ranks of a job count as one run."""
_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "integrations", "triton", "startup")


def exec_with_tuner(command: list[str]) -> NoReturn:
    """Replace this process with the command, in which every Python starts with the drop-in enabled."""
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {RUN_VARIABLE: os.urandom(8).hex(), **os.environ, "PYTHONPATH": path}
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    print(end="", flush=True)  # What start-up code has printed would be lost with this process.
    os.execvpe(command[0], command, environment)
