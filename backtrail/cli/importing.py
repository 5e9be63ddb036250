"""`import`."""

from argparse import Namespace

from backtrail.cli.opening import deployed
from backtrail.cli.recording import checked_tenant
from backtrail.cli.terminal import say, say_json
from backtrail.common.progress import tracked
from backtrail.producers.importers import read_runs
from backtrail.producers.importers.transcript import Target, key_of_score, write_given_score
from backtrail.schemas.keys import StreamKey
from backtrail.wording import counted


def import_files(arguments: Namespace) -> int:
    """Every file is checked before any is imported."""
    runs = [(path, run) for path in arguments.files for run in read_runs(path)]
    results = []
    with deployed() as deployment:
        tenant, seen = checked_tenant(arguments.tenant) or deployment.settings.own_tenant, set()
        with deployment.journal.spooling() as sink:
            target = Target(tenant, sink, deployment.journal.redactor, deployment.settings.tier)
            for path, run in tracked(runs, "importing"):
                key = StreamKey(tenant, run.run_id)
                new = run.run_id not in seen and not deployment.store.holds(key)
                if new:
                    run.write(target)
                elif run.is_a_trace:
                    run.write(target._replace(stored_spans={e.span_id for e in deployment.store.load(key).events}))
                for score in run.scores:
                    if not deployment.store.holds(key_of_score(tenant, run.run_id, score)):
                        write_given_score(run.run_id, score, target)
                seen.add(run.run_id)
                results.append({"file": str(path), "format": run.format, "run_id": run.run_id, "new": new})
        deployment.catch_up()
    if arguments.json:
        say_json(results)
    for path in () if arguments.json else dict.fromkeys(map(str, arguments.files)):
        own = [result for result in results if result["file"] == path]
        known = sum(not result["new"] for result in own)
        say(f"{path}: {counted(len(own), 'run')} ({own[0]['format']})" + (f", {known} already there" if known else ""))
    return 0
