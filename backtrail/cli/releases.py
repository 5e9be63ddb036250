"""`release list`, `show`, `diff`, `promote` and `checkout`."""

from argparse import Namespace
from datetime import UTC, datetime
from pathlib import Path

from backtrail.cli.opening import deployed, open_run, reading_of
from backtrail.cli.terminal import clipped, columns, say, say_json, say_table, styled
from backtrail.errors import InputError
from backtrail.governance.checkout import checkout, install_packages
from backtrail.governance.releases import promote
from backtrail.schemas.events import MAX_PAYLOAD_BYTES
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.manifests import ReleaseManifest
from backtrail.wording import counted


def _short(identity: str) -> str:
    return identity[:12] if is_sha256(identity) else identity or "(absent)"


def list_releases(arguments: Namespace) -> int:
    with deployed() as deployment:
        rows = [
            {"tenant": r.tenant, "release": r.id, "name": r.manifest.name, "files": len(r.manifest.code)}
            for r in reading_of(deployment).releases()
        ]
    if arguments.json:
        say_json(rows)
    elif rows:
        say_table(
            ["RELEASE", "NAME", "TENANT", "FILES"],
            ([str(r["release"])[:12], r["name"], r["tenant"], r["files"]] for r in rows),
        )
    else:
        say("No releases yet; a run records its own.")
    return 0


def show(arguments: Namespace) -> int:
    with deployed() as deployment:
        release = reading_of(deployment).find_release(arguments.release)
        promoted = reading_of(deployment).promotions(release)
    if arguments.json:
        say_json(
            {
                "release": release.id,
                "tenant": release.tenant,
                "manifest": release.manifest.model_dump(),
                "promotions": promoted,
            }
        )
        return 0
    say(styled(f"release {release.id}", "bold"))
    parts = [
        (name, _short(value))
        for name, _, value in ReleaseManifest().changes(release.manifest)
        if not name.startswith("packages/")
    ]
    say_table([], [*parts, ("packages", f"{len(release.manifest.packages)}; --json lists them")], "  ")
    say(
        styled("Why it was considered safe", "bold")
        if promoted
        else "No promotion was recorded, so nothing says why it was considered safe."
    )
    for promotion in promoted:
        when = datetime.fromtimestamp(promotion["time_us"] / 1e6, UTC).strftime("%Y-%m-%d %H:%M UTC")
        doubt = styled("" if promotion["verified"] else "(this record does not verify)", "red")
        say(
            " ", styled(promotion["stage"], "green"), f"by {promotion['actor']} on {when}: {promotion['reason']}", doubt
        )
        evidence = (
            [e["name"], e["sha256"][:12], clipped(" ".join((e["text"] or "")[:400].split()), columns() - 44)]
            for e in promotion["evidence"]
        )
        say_table([], evidence, "    ")
    return 0


def diff(arguments: Namespace) -> int:
    with deployed() as deployment:
        old, new = (reading_of(deployment).find_release(reference) for reference in arguments.releases)
        words = reading_of(deployment).changed_words(old, new)
    changes = old.manifest.changes(new.manifest)
    if arguments.json:
        listed = [{"what": what, "from": a, "to": b} for what, a, b in changes]
        say_json({"releases": [old.id, new.id], "changes": listed, "words": [each._asdict() for each in words]})
    elif changes:
        say_table(["WHAT", old.id[:12], new.id[:12]], ([what, _short(a), _short(b)] for what, a, b in changes))
        for what, line, changed in words:
            say(styled(f"{what}, line {line}" if line else what, "bold"))
            for sign, own, style in (("-", "removed", "red"), ("+", "added", "green")):
                text = "".join(text for change, text in changed if change in ("same", own))
                for each in text.splitlines():
                    say(styled(f"  {sign} {each}", style))
    else:
        say("They are the same release.")
    return 0


def promote_release(arguments: Namespace) -> int:
    evidence = {}
    for item in arguments.evidence:
        name, _, file = item.rpartition("=")
        if Path(file).stat().st_size > MAX_PAYLOAD_BYTES:
            raise InputError(f"{file} is larger than a payload may be ({MAX_PAYLOAD_BYTES // 1024**2} MB)")
        evidence[name or Path(file).name] = Path(file).read_bytes()
    with deployed() as deployment:
        release = reading_of(deployment).find_release(arguments.release)
        record = promote(deployment, release, arguments.to, arguments.reason, evidence)
    if arguments.json:
        say_json({"release": release.id, "promotion": record.run_id})
    else:
        say(
            f"Recorded the promotion of {release.id[:12]} to {arguments.to}, with {counted(len(evidence), 'evidence file')}."
        )
    return 0


def checkout_run(arguments: Namespace) -> int:
    with deployed(catch_up=False) as deployment:
        verified = open_run(deployment, arguments.run, arguments, "read").verified
    if not verified.intact:
        raise InputError("the run's evidence was altered; `backtrail verify` says how")
    gaps = checkout(deployment, verified, arguments.repo, arguments.folder, worktree=arguments.worktree)
    if arguments.packages:
        install_packages(deployment, verified, arguments.folder, allow_builds=arguments.allow_builds)
    if arguments.json:
        say_json({"folder": str(arguments.folder), "not_restored": gaps})
        return 0
    packages = (
        "Its packages are in .venv there." if arguments.packages else "--packages would install its packages too."
    )
    say(f"Restored the source in {arguments.folder}.", "" if arguments.worktree else packages)
    for gap in gaps[:20]:
        say(styled("  not restored:", "yellow"), gap)
    return 0
