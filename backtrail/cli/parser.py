"""Every command and flag. They are a promise: add, and never remove."""

import argparse
import re
from pathlib import Path
from typing import Any

from backtrail import __version__

_RUN = "a run id or its start, TENANT/ID, or `latest`"
_RUN_OR_FILE = f"{_RUN}; or an exported file"
_STEP = "its number, as `show` gives it, or an event's id"
_EPILOG = """exit status: 0 fine; 1 a violation, hash mismatch or divergence; 2 bad usage or input;
3 evidence incomplete; 4 a service is unreachable. Settings: BACKTRAIL_* variables or backtrail.toml."""


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(%?)", text.strip())
    if not found or float(found[1]) > (100 if found[2] else 1):
        raise argparse.ArgumentTypeError(f"{text!r} is no share; give one such as 0.9 or 90%")
    return float(found[1]) / (100 if found[2] else 1)


class _Commands:
    def __init__(self, parser: argparse.ArgumentParser, required: bool = False) -> None:
        self._commands = parser.add_subparsers(metavar="COMMAND", required=required)

    def add(self, name: str, handler: str, summary: str, run: str = "", purpose: bool = False) -> Any:
        """Returns the command's `add_argument`."""
        parser = self.group(name, summary)
        parser.set_defaults(handler=handler)
        parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print only JSON")
        if run:
            parser.add_argument("run", metavar="RUN", help=run)
        if purpose:
            parser.add_argument("--purpose", default="", help="why, for the access log")
        return parser.add_argument

    def group(self, name: str, summary: str) -> argparse.ArgumentParser:
        return self._commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", allow_abbrev=False
        )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="backtrail", description="Provenance and replay for AI agents.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"backtrail {__version__}")
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    commands = _Commands(parser)
    for add in (
        _recording,
        _finding,
        _reading,
        _investigating,
        _replaying,
        _gating,
        _querying,
        _releases,
        _fleet,
        _governing,
    ):
        add(commands)
    return parser


def _recording(commands: _Commands) -> None:
    commands.add("demo", "demo:demo", "follow a wrong refund from the complaint to a proven fix")
    flag = commands.add("record", "recording:record", "record a Python program as one run: record -- python agent.py")
    flag("--release", help="a name for the release")
    flag("--tenant")
    flag("--tier", type=int, choices=range(4), help="how much to keep; 3 is everything")
    flag("--subject", action="append", default=[], help="someone whose data the run holds")
    flag("--session", help="the conversation that this run is a turn of")
    flag("--label", metavar="NAME=VALUE", action="append", default=[], help="for filters and SQL; may be repeated")
    flag = commands.add(
        "import", "recording:import_files", "turn chat logs, ATIF trajectories or OTLP traces into runs"
    )
    flag("files", metavar="FILE", nargs="+", type=Path)
    flag("--tenant")


def _filters(flag: Any) -> None:
    flag("--session", help="the turns of this conversation")
    flag("--subject", help="the runs that hold this person's data")
    flag("--label", metavar="NAME=VALUE", action="append", help="may be repeated; a NAME alone takes any value")
    flag("--score", metavar="TEST", action="append", help="such as 'thumbs<1'; may be repeated")
    flag("--agent", metavar="NAME")
    flag("--release", help="its name, or the start of its id")
    flag("--code", help="a finding's code, or `violation` for any")
    flag("--since", metavar="TIME", help="such as 2026-12-01, yesterday or 3d; in UTC unless it names a zone")
    flag("--until", metavar="TIME", help="a day counts to its end")


def _finding(commands: _Commands) -> None:
    flag = commands.add("runs", "finding:runs", "list runs, newest first", purpose=True)
    _filters(flag)
    flag("--limit", type=_count, metavar="N", help="default: 50, or 10,000 with --json")
    flag("--tasks", action="store_true", help="with --json: add the start of each task, as the table has it")
    flag = commands.add(
        "search", "finding:search", "find the runs that hold some words, ids or addresses", purpose=True
    )
    flag("words", metavar="WORDS", nargs="+", help="a run must hold them all; quote a phrase")
    _filters(flag)
    flag("--limit", type=_count, metavar="N", help="default: 50")
    flag = commands.add("score", "finding:score", "attach feedback or a grade to a run", _RUN)
    flag("name", metavar="NAME", help="such as thumbs")
    flag("value", metavar="VALUE", help="a number, or true or false")
    flag("--comment", default="")
    flag("--step", help="score only this step: its number, or an event's id")


def _reading(commands: _Commands) -> None:
    flag = commands.add("show", "reading:show", "show a run's decision graph as a tree", purpose=True)
    flag("run", metavar="RUN", nargs="?", help=_RUN_OR_FILE)
    flag("--session", help="in place of RUN: every turn of this conversation")
    flag("--checklist", action="store_true", help="answer 15 questions on whether the run is reproducible")
    flag("--event", metavar="ID", help="print one event, or one step by its number, with its whole payloads")
    flag = commands.add(
        "verify", "reading:verify", "check a run's hashes, chains, signature and invariants", _RUN_OR_FILE
    )
    flag("--key", action="append", default=[], type=Path, help="trust only this public key; may be repeated")
    flag("--checkpoint", type=Path, help="also check the run against this checkpoint")
    flag = commands.add(
        "diff", "reading:diff", "align two runs, and say what changed first", _RUN_OR_FILE, purpose=True
    )
    flag("other", metavar="RUN")
    flag = commands.add(
        "export", "reading:export", "write a run as one self-contained file", _RUN_OR_FILE, purpose=True
    )
    flag("-o", "--output", metavar="FILE", type=Path, required=True, help="- for standard output")
    flag("--format", choices=("bundle", "html", "mermaid", "prov"), default="bundle")
    flag("--html", dest="format", action="store_const", const="html", help="one page, for an incident report")


def _replaying(commands: _Commands) -> None:
    summary = "replay a run from its artifacts, or run code on them: --agent MODULE:FUNCTION, or -- CMD"
    flag = commands.add("replay", "replaying:replay_command", summary, purpose=True)
    flag("run", metavar="RUN", nargs="?", help=_RUN_OR_FILE)
    flag("--session", help="in place of RUN: every turn of this conversation")
    flag("--where", metavar="SQL", help="in place of RUN: every run that meets this condition on the `runs` view")
    for name, what in (
        ("agent", "task"),
        ("policy", "decision states"),
        ("verifier", "candidates"),
        ("retriever", "queries"),
    ):
        flag(f"--{name}", metavar="MODULE:FUNCTION", help=f"run this on the recorded {what}")
    _steering(flag)
    flag("--fork-at", metavar="STEP", type=_count, help="with --live model: go live from this step")
    flag("--accept", metavar="TERMS", default="", help="judge by contract: route,tools,verdict,cost=FACTOR")
    flag("--check-schedule", action="store_true", help="also try other completion orders")
    flag("--partial", action="store_true", help="accept missing evidence, as a PARTIAL_REPLAY")
    flag("--as-released", action="store_true", help="run the source and the packages that the run had, not today's")
    flag("--allow-builds", action="store_true", help="with --as-released: also build packages that have no wheel")
    flag("--key", action="append", default=[], type=Path, help="trust only this public key; may be repeated")
    flag("--jobs", metavar="N", type=_count, help="with --where: replays at once; default: one a core")


def _steering(flag: Any) -> None:
    flag("--rerun", metavar="TOOL", action="append", default=[], help="run this tool's code, on its own recorded calls")
    flag("--live", metavar="NAME", action="append", default=[], help="call this tool, host or `model` for real")
    flag("--double", metavar="TOOL=MODULE:FUNCTION", action="append", default=[], help="run a test double for a tool")
    flag("--override", metavar="STEP=JSON", action="append", default=[], help="another result for a step or a tool")
    flag("--allow-write", metavar="PATH", action="append", default=[], help="let the code write here")
    flag("--allow-exec", action="store_true", help="let the code start programs, inside the sandbox")
    flag("--no-sandbox", action="store_true", help="keep only the Python-level guards")
    flag("--timeout", metavar="SECONDS", type=_count, default=600)


def _investigating(commands: _Commands) -> None:
    flag = commands.add(
        "why", "why:why", "say where the values of a step, or of the outcome, came from", _RUN_OR_FILE, purpose=True
    )
    flag("--step", help=_STEP)
    flag = commands.add(
        "diagnose", "diagnosing:diagnose_command", "name the step where a run went wrong", _RUN_OR_FILE, purpose=True
    )
    flag("--step", help=f"the step that is wrong: {_STEP}")
    flag("--value", metavar="TEXT", help="the value that is wrong")
    flag(
        "--good", metavar="SCORE", help="compare with similar runs that have this score, such as reward or 'rating>=4'"
    )
    flag("--agent", metavar="MODULE:FUNCTION", help="with --check and --live model: test by forking the run")
    flag("--check", metavar="MODULE:FUNCTION", help="is given a fork's outcome, and returns true if that is good")
    flag("--budget", metavar="CALLS", type=_count, default=500, help="of the live model; default: 500")
    _steering(flag)
    flag = commands.add(
        "impact", "impact:impact_command", "list the runs that were exposed to something, and harmed", purpose=True
    )
    flag("thing", metavar="THING", nargs="?", help="a SHA-256 or its start, a memory item, a tool, or TOOL@VERSION")
    flag("--from", dest="origin", metavar="RUN:STEP", help="in place of THING: the step where the fault entered")
    flag("--value", metavar="TEXT", help="with --from: the value that is wrong")
    flag("--csv", metavar="FILE", nargs="?", const="-", help="with --from: list the side effects to undo")


def _gating(commands: _Commands) -> None:
    flag = commands.add(
        "gate", "gating:gate_command", "say what a candidate would have done otherwise in recorded runs", purpose=True
    )
    flag("--where", metavar="SQL", required=True, help="the runs that meet this condition on the `runs` view")
    flag("--agent", metavar="MODULE:FUNCTION", help="the candidate; or give its command after --")
    flag("--expect", metavar="SQL", action="append", default=[], help="the runs that meet this condition may change")
    flag("--min-coverage", metavar="SHARE", type=_share, default=0.9, help="of runs that can be judged; default: 90%%")
    flag(
        "--ignore-outcome", action="store_true", help="compare only side effects, as when a live model words the answer"
    )
    flag("--markdown", metavar="FILE", type=Path, help="write the table for a pull request")
    flag("--junit", metavar="FILE", type=Path, help="write a test report")
    flag("-o", "--output", metavar="FILE", type=Path, help="write a signed result, for `release promote --evidence`")
    _steering(flag)
    flag("--jobs", metavar="N", type=_count, help="replays at once; default: one a core")


def _querying(commands: _Commands) -> None:
    commands.add(
        "sql", "querying:sql", "query the views: runs, sessions, scores, model_calls, tool_calls, findings and more"
    )("query", metavar="QUERY")
    commands.add("report", "querying:report", "show replay quality across the fleet")(
        "--days", type=_count, help="only the last N days"
    )
    flag = commands.add("serve", "serving:serve", "serve the web console and the OTLP intake")
    flag("--host", default="127.0.0.1")
    flag("--port", type=int, default=4318)
    flag("--grpc-port", type=int, metavar="PORT", help="for OTLP over gRPC (default: 4317, unless --port is given)")
    flag = commands.add("rebuild", "querying:rebuild_command", "rebuild ClickHouse, alerting nobody")
    flag("--from-archive", action="store_true", help="read the bundles, not the events topic")
    flag("--store", action="store_true", help="also restore the object store from the events topic")
    flag("--since", metavar="TIME", help="rewind the topic only to this time, such as 2026-12-01 or 3d")
    flag("--database", metavar="NAME", help="build this database, beside the live one")


def _releases(commands: _Commands) -> None:
    release = _Commands(commands.group("release", "list, show, compare, promote and check out releases"), required=True)
    named = "a release's id or its start, its name, or a run of it"
    release.add("list", "releases:list_releases", "list releases")
    release.add("show", "releases:show", "show a release, and why it was considered safe")("release", help=named)
    release.add("diff", "releases:diff", "show what differs between two releases")(
        "releases", nargs=2, metavar="RELEASE", help=named
    )
    flag = release.add("promote", "releases:promote_release", "record a promotion with its evidence")
    flag("release", help=named)
    flag("--to", metavar="STAGE", required=True, help="such as shadow, canary or production")
    flag("--reason", required=True)
    flag("--evidence", metavar="NAME=FILE", action="append", default=[], help="a test, benchmark or canary report")
    flag = release.add(
        "checkout", "releases:checkout_run", "restore a run's source into a new folder", _RUN_OR_FILE, purpose=True
    )
    flag("folder", metavar="FOLDER", type=Path)
    flag("--repo", type=Path, default=Path(), help="a clone that has the commit; default: here")
    flag("--packages", action="store_true", help="also install the run's packages, in FOLDER/.venv")
    flag("--allow-builds", action="store_true", help="with --packages: also build those that have no wheel")
    flag("--worktree", action="store_true", help="restore the worktree that the agent edited, not the agent")


def _fleet(commands: _Commands) -> None:
    flag = commands.add("init", "operating:init", "create and check keys, topics, the bucket and tables")
    flag(
        "--print",
        choices=("kafka", "store", "clickhouse", "all"),
        nargs="?",
        const="all",
        help="change nothing, and print what an administrator must apply",
    )
    commands.add("doctor", "operating:doctor", "say what is wrong, and how to mend it")
    commands.add("ship", "operating:ship", "send this machine's spools to Kafka")(
        "--follow", action="store_true", help="keep going, as a sidecar"
    )
    flag = commands.add("process", "operating:process", "run a stream-processing worker")
    flag("--engine", choices=("faust", "confluent"), default="faust")
    listen = {"metavar": "[HOST:]PORT", "help": "serve /metrics, /healthz and /readyz here"}
    flag("--listen", **listen)
    commands.add("alerts", "operating:alerts", "deliver violations to the configured routes")("--listen", **listen)
    flag = commands.add("dead-letters", "operating:dead_letters_command", "list the records that were set aside")
    flag("--redrive", action="store_true", help="send back those that now decode")
    commands.add("seal", "operating:seal", "judge and sign a run now, whatever its size", _RUN)


def _governing(commands: _Commands) -> None:
    flag = commands.add("audit", "governing:audit_command", "re-check the stored bundles, and look across runs")
    flag("--checkpoint", action="append", default=[], type=Path, help="check against this; several go oldest first")
    flag("--across-runs", action="store_true", help="only look across runs, which reads no bundle")
    flag("--every", metavar="SECONDS", type=_count, help="repeat for ever, as the periodic auditor")
    flag = commands.add("checkpoint", "governing:checkpoint", "write a signed Merkle root over the manifests")
    flag("-o", "--output", metavar="FILE", type=Path, required=True)
    flag("--after", metavar="FILE", type=Path, help="extend this earlier checkpoint")
    dry_run = {"action": "store_true", "help": "only say what would happen"}
    commands.add("retain", "governing:retain", "lower old runs' tiers by the retention policy")("--dry-run", **dry_run)
    commands.add("hold", "governing:hold", "put a run on legal hold", _RUN, purpose=True)("--lift", action="store_true")
    flag = commands.add("erase", "governing:erase", "erase runs for good, leaving a signed record", purpose=True)
    flag("run", metavar="RUN", nargs="?", help=_RUN)
    flag("--subject", help="every run that declared this subject")
    flag("--tenant", help="every run of this tenant; with --subject, only within it")
    flag("--dry-run", **dry_run)
    keys = _Commands(commands.group("keys", "manage signing keys, encryption keys and console tokens"), required=True)
    keys.add("public", "keys:public", "print the public signing key, making the pair if there is none")
    flag = keys.add("rotate", "keys:rotate", "make a new signing key; the old one stays trusted")
    flag("--tenant", help="make a new encryption key for this tenant instead")
    flag = keys.add("reencrypt", "keys:reencrypt", "write a tenant's objects again, under its present key")
    flag("name", metavar="TENANT")
    keys.add("trust", "keys:trust", "trust a public key")("file", metavar="FILE", type=Path)
    keys.add("encrypt", "keys:encrypt", "encrypt new bundles, under a key for each tenant")
    flag = keys.add("tenant", "keys:tenant", "write a keys folder and ClickHouse row policies for one tenant's readers")
    flag("name", metavar="TENANT")
    flag("-o", "--output", metavar="FOLDER", type=Path, required=True)
    flag = keys.add("token", "keys:token", "make a console token, and print the settings that admit it")
    flag("name", metavar="NAME", help="who holds it, for the access log")
    flag("--tenant", default="default")
    flag("--role", action="append", choices=("metadata", "payloads", "ingest", "scores"), required=True)
