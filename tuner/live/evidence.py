"""Makes a live winner's `Evidence`, and holds it against a later call."""

import json
import os
import time
from typing import Any

from tuner.live.call import Call
from tuner.live.command import RUN_VARIABLE
from tuner.live.warm_up import has_values
from tuner.spec.evidence import Evidence

_OWN_RUN = os.urandom(8).hex()
_MOST_CONFIGS, _MOST_BLANKS, _MOST_LAUNCH_CHARS = 500, 50, 10_000


def evidence_now(
    verified: bool, remark: str, configs: set[str], launches: list[Any], blanks: list[str]
) -> Evidence:
    while len(json.dumps(launches)) > _MOST_LAUNCH_CHARS:
        launches = launches[1:]
    listed = sorted(configs) if len(configs) <= _MOST_CONFIGS else []
    run, at = os.environ.get(RUN_VARIABLE, _OWN_RUN)[:32], round(time.time(), 3)
    return Evidence(verified, remark[:500], listed, run, at, launches, blanks[:_MOST_BLANKS])


def covers(evidence: Evidence, call: Call) -> bool:
    """Whether this call has nothing new to show: no further config, and no values in place of blanks."""
    return not evidence.unmet(call.config_digests) and not has_values(call.arguments, evidence.blanks)
