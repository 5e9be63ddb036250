"""`export`."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from backtrail.cli.diagnosing import complaint_in, diagnosis_for
from backtrail.cli.opening import Opened, deployed, open_run, reading_of, write_output
from backtrail.cli.terminal import say, say_findings, say_json
from backtrail.cli.why import history_for
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, MissingExtraError
from backtrail.forensics.investigation.complaint import Complaint
from backtrail.forensics.reports.exports import mermaid, prov_json
from backtrail.schemas.wire.bundle import pack


def export(arguments: Namespace) -> int:
    if complaint_in(arguments) != Complaint() and arguments.format != "html":
        raise InputError("--step, --value and --good go with --html")
    with deployed(catch_up=False) as deployment:
        opened = open_run(deployment, arguments.run, arguments, "export")
        verified, data = opened.verified, _exported(deployment, opened, arguments)
    if arguments.output == Path("-"):
        sys.stdout.buffer.write(data)
        return 0
    write_output(arguments.output, data)
    if arguments.json:
        say_json({"run_id": verified.evidence.key.run_id, "file": str(arguments.output), "bytes": len(data)})
    else:
        say(f"Wrote {arguments.output} ({len(data):,} bytes).")
    return 0


def _report(deployment: Deployment, opened: Opened, arguments: Namespace) -> str:
    try:
        from backtrail.console.export import report_of
    except ImportError:
        raise MissingExtraError("console", "HTML export") from None
    key, reading = opened.verified.evidence.key, reading_of(deployment, arguments)
    is_asked = complaint_in(arguments) != Complaint()
    history = history_for(deployment, opened, arguments) if is_asked else None
    return report_of(
        opened.verified,
        replays=[] if opened.is_file else reading.replays(key),
        scores=[] if opened.is_file else reading.scores(key),
        prices=deployment.settings.prices,
        diagnosis=diagnosis_for(deployment, opened, history, arguments) if history else None,
    )


def _exported(deployment: Deployment, opened: Opened, arguments: Namespace) -> bytes:
    verified, form = opened.verified, arguments.format
    if form == "html":
        return _report(deployment, opened, arguments).encode()
    if form == "mermaid":
        return mermaid(verified.graph).encode()
    if form == "prov":
        return json.dumps(prov_json(verified.graph), indent=1).encode()
    if verified.evidence.damage:
        # Packing what could be read would drop the very signs of the damage.
        say_findings([finding.describe(verified.evidence.key) for finding in verified.evidence.damage])
        raise InputError("the run's stored objects are damaged; copy them as they are instead")
    return pack(verified.evidence.bundle())
