"""`export`."""

import json
import logging
import sys
from argparse import Namespace
from pathlib import Path

from backtrail.cli.diagnosing import complaint_in, diagnosis_for
from backtrail.cli.opening import Opened, check_output, deployed, open_run, reading_of, write_output
from backtrail.cli.terminal import say, say_findings, say_json
from backtrail.cli.why import history_for
from backtrail.common.files import write_private
from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, MissingExtraError
from backtrail.forensics.investigation.complaint import Complaint
from backtrail.forensics.reports.datasets import FORMATS, format_of, left_out_in_words
from backtrail.forensics.reports.exports import mermaid, prov_json
from backtrail.schemas.wire.bundle import pack
from backtrail.wording import counted


def _export_many(arguments: Namespace) -> int:
    form, is_piped = arguments.format or format_of(arguments.output.name), arguments.output == Path("-")
    if not is_piped:
        check_output(arguments.output)
    with deployed() as deployment:
        reading, wanted = reading_of(deployment, arguments), arguments.where
        if wanted is None:
            key = reading.resolve(arguments.run) if arguments.run else reading.turns(arguments.session)[0]
            wanted = f"tenant = '{key.tenant}' AND run_id = '{key.run_id}'"
        dataset = reading.export(wanted, form, sessions=arguments.sessions or arguments.session is not None)
        if is_piped:
            sys.stdout.buffer.writelines(dataset)
        else:
            write_private(arguments.output, tracked(dataset, "exporting"))
    if left_out := dataset.counts["left_out"]:
        logging.getLogger("backtrail").warning("%s", left_out_in_words(left_out))
    if arguments.json and not is_piped:
        say_json({"file": str(arguments.output), **dataset.counts})
    elif not is_piped:
        say(f"Wrote {counted(dataset.counts['runs'], 'run')} to {arguments.output}.")
    return 0


def export(arguments: Namespace) -> int:
    if [arguments.run, arguments.where, arguments.session].count(None) != 2:
        raise InputError("give a RUN, such as `latest`, or --where, or --session")
    if complaint_in(arguments) != Complaint() and arguments.format != "html":
        raise InputError("--step, --value and --good go with --html")
    if arguments.run is None or arguments.sessions or arguments.format in FORMATS:
        return _export_many(arguments)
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
