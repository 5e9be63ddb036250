"""The variables that a replay's process is started with."""

import os
import re
from pathlib import Path

from backtrail.evidence.verification import Verification
from backtrail.producers.redaction.secret_names import is_secret_variable
from backtrail.replay.child.sandbox import OWN_VARIABLE
from backtrail.replay.plan import Plan
from backtrail.schemas.events import stand_in_for
from backtrail.schemas.loose_json import members, parse


def _in_dotenv() -> list[str]:
    """The variables that `.env` gives. Loaders of that file leave one alone that is already set, even to a stand-in."""
    try:
        return re.findall(r"(?m)^[ \t]*(?:export +)?(\w+) *=", Path(".env").read_text("utf-8-sig", "replace"))
    except OSError:
        return []


def _inherited(verified: Verification, spared: list[str]) -> dict[str, str]:
    """Stand-ins for the secret variables that the original had, so that SDKs start without a key; and its hash seed.

    A recording supplies only names that look like secrets, and one number.
    """
    task = verified.graph.task
    environment = members(parse(verified.evidence.documents.get(task.body.environment if task else "", b"")))
    listed = environment.get("secret_variables")
    names = (
        [n for n in listed[:200] if isinstance(n, str) and re.fullmatch(r"\w{1,80}", n, re.ASCII)]
        if isinstance(listed, list)
        else []
    )
    seed = str(members(environment.get("runtime")).get("hash_seed"))
    seeded = {"PYTHONHASHSEED": seed} if re.fullmatch(r"[0-9]{1,10}", seed) and int(seed) < 2**32 else {}
    return seeded | {name: stand_in_for(name) for name in names if is_secret_variable(name) and name not in spared}


def _time_zone(verified: Verification) -> dict[str, str]:
    zone = verified.graph.task.body.time_zone if verified.graph.task else ""
    return {"TZ": zone} if re.fullmatch(r"[\w<][\w<>+,:./-]{0,100}", zone, re.ASCII) and ".." not in zone else {}


def variables_for(verified: Verification, plan: Plan) -> dict[str, str]:
    own = {"PYTHONDONTWRITEBYTECODE": "1", "BACKTRAIL_ENABLED": "false", OWN_VARIABLE: ""} | _time_zone(verified)
    if plan.release:
        own["PYTHONPATH"] = os.pathsep.join(plan.release.import_path)
    return _inherited(verified, _in_dotenv() if plan.calls_anything_live else []) | os.environ | own
