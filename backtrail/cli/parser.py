"""Every command and flag. They are a promise: add, and never remove."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backtrail import __version__

_RUN = "a run id or its start, TENANT/ID, or `latest`"
_RUN_OR_FILE = f"{_RUN}; or an exported file"
_STEP = "its number, as `show` gives it, or an event's id"
_CODE = "MODULE:FUNCTION"
_TENANT = "whose runs these are; default: the `tenant` setting, or `default`"
_KEY = {
    "metavar": "FILE",
    "action": "append",
    "default": [],
    "type": Path,
    "help": "trust only this public key; may be repeated",
}
_LISTEN = {"metavar": "[HOST:]PORT", "help": "serve /metrics, /healthz and /readyz here"}
_BY_JOB = {
    "Record": "demo record sidecar import",
    "Find a run": "runs search show score serve mcp",
    "Investigate": "why diagnose impact diff verify export",
    "Learn of a fault early": "drift evaluate watch",
    "Prove a fix": "replay gate release",
    "Query the fleet": "sql report",
    "Run a fleet": "init doctor process alerts ship dead-letters seal rebuild",
    "Keep or erase evidence": "audit checkpoint retain hold erase keys",
    "Set up your shell": "completion",
}
_EXAMPLES = {
    "record": ["record -- python agent.py"],
    "runs": ["runs --subject mia@example.com --since 3d", "runs --score 'thumbs<1'"],
    "search": ["search ORD-1012", 'search "opened items" --since yesterday'],
    "score": ['score latest thumbs 0 --comment "wrong amount"'],
    "why": ["why latest --step 6"],
    "diagnose": ["diagnose latest --step 6 --value 5240"],
    "impact": ["impact --cause latest --step 6 --value 5240", "impact --from latest:4 --csv undo.csv"],
    "replay": ["replay latest -- python agent.py", "replay latest --agent shop:support --rerun find_policy"],
    "gate": [
        "gate --where \"agent = 'support'\" --agent shop:support --rerun find_policy",
        "gate --where true --sessions --agent shop:support --live model --ignore-outcome --samples 4",
    ],
    "export": [
        "export latest -o run.btb",
        "export --where \"agent = 'support'\" --sessions --format chat -o chats.jsonl",
    ],
    "drift": ["drift --agent support --since 3d"],
    "evaluate": ["evaluate checks:is_polite --where \"agent = 'support'\" --against thumbs", "evaluate no_loop"],
    "sql": ['sql "SELECT agent, count() FROM runs GROUP BY agent"'],
    "completion": ["completion bash >> ~/.bashrc"],
}
_EPILOG = """Start with `backtrail demo`. `backtrail COMMAND --help` describes one command.
Settings come from BACKTRAIL_* variables, or from backtrail.toml.

Exit status:
  0  all is well
  1  a violation, altered evidence, or a replay that went otherwise
  2  bad usage or input
  3  evidence is missing
  4  a service cannot be reached"""


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) ?(%?)", text.strip())
    if not found or float(found[1]) > (100 if found[2] else 1):
        raise argparse.ArgumentTypeError(f"{text!r} is no share; give one such as 0.9 or 90%")
    return float(found[1]) / (100 if found[2] else 1)


def _dollars(text: str) -> float:
    if not (found := re.fullmatch(r"\$?(\d{1,9}(?:\.\d*)?|\.\d+)", text.strip())) or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is no amount of dollars above 0, such as 2.50")
    return float(found[1])


class _Commands:
    def __init__(self, parser: argparse.ArgumentParser, **options: Any) -> None:
        self._commands = parser.add_subparsers(metavar="COMMAND", prog=parser.prog, **options)
        self.summaries: dict[str, str] = {}

    def add(self, name: str, handler: str, summary: str, run: str = "", purpose: bool = False) -> Any:
        """Returns the command's `add_argument`."""
        parser = self.group(name, summary)
        parser.set_defaults(handler=handler)
        parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print only JSON")
        if run:
            parser.add_argument("run", metavar="RUN", help=run)
        if purpose:
            parser.add_argument("--purpose", metavar="TEXT", default="", help="why you ask, for the access log")
        return parser.add_argument

    def group(self, name: str, summary: str) -> argparse.ArgumentParser:
        self.summaries[name] = summary
        examples = [f"  backtrail {example}" for example in _EXAMPLES.get(name, ())]
        parser: argparse.ArgumentParser = self._commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog="\n".join(["examples:", *examples]) if examples else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        return parser

    def by_job(self) -> str:
        sections = (
            "\n".join([f"{job}:", *(f"  {name:<14}{self.summaries[name]}" for name in names.split())])
            for job, names in _BY_JOB.items()
        )
        return "\n\n".join(sections)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="backtrail",
        usage="backtrail COMMAND ...",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"backtrail {__version__}")
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    commands = _Commands(parser, help=argparse.SUPPRESS)
    for add in (
        _recording,
        _finding,
        _reading,
        _investigating,
        _watching,
        _replaying,
        _gating,
        _querying,
        _releases,
        _fleet,
        _governing,
    ):
        add(commands)
    flag = commands.add("completion", "completion:completion", "print the code that completes commands with Tab")
    flag("shell", choices=("bash", "zsh", "fish"), help="the shell that will run it")
    parser.description = (
        f"Record what an AI agent saw and did, find where it went wrong, and prove the fix.\n\n{commands.by_job()}"
    )
    return parser


def _recording(commands: _Commands) -> None:
    flag = commands.add("demo", "demo:demo", "follow a wrong refund from the complaint to a proven fix")
    flag("--week", action="store_true", help="also record a week of traffic with a bad release in it, and find that")
    flag = commands.add("record", "recording:record", "record a Python program, unchanged, as one run")
    flag("--release", metavar="NAME", help="a name for this version of the agent")
    flag("--tenant", help=_TENANT)
    flag("--tier", type=int, choices=range(4), help="how much to keep: 0 no content, 1 enough to replay, 3 all")
    flag("--subject", action="append", default=[], help="a person whose data the run holds; may be repeated")
    flag("--session", help="the conversation that this run is a turn of")
    flag("--label", metavar="NAME=VALUE", action="append", default=[], help="for filters and SQL; may be repeated")
    flag(
        "--try",
        dest="try_replay",
        action=argparse.BooleanOptionalAction,
        help="replay it once in the sandbox, to see whether it can be; the default on a terminal",
    )
    flag = commands.add("import", "importing:import_files", "turn chat logs, ATIF files or OTLP traces into runs")
    flag("files", metavar="FILE", nargs="+", type=Path, help="JSON or JSON Lines, gzipped or not")
    flag("--tenant", help=_TENANT)


def _filters(flag: Any) -> None:
    flag("--session", help="the turns of this conversation")
    flag("--subject", help="the runs that hold this person's data")
    flag("--label", metavar="NAME=VALUE", action="append", help="may be repeated; a NAME alone takes any value")
    flag("--score", metavar="TEST", action="append", help="such as 'thumbs<1'; may be repeated")
    flag("--agent", metavar="NAME", help="the runs of the agent with this name")
    flag("--release", help="a release's name, or the start of its id")
    flag("--code", "--finding", help="a finding's code, or `violation` for any")
    flag("--since", metavar="TIME", help="such as 2026-12-01, yesterday or 3d; in UTC unless it names a zone")
    flag("--until", metavar="TIME", help="a day counts to its end")


def _finding(commands: _Commands) -> None:
    flag = commands.add("runs", "searching:runs", "list runs, newest first", purpose=True)
    _filters(flag)
    flag("--limit", type=_count, metavar="N", help="default: 50, or 10,000 with --json")
    flag("--tasks", action="store_true", help="with --json: add the start of each task, as the table has it")
    flag = commands.add(
        "search", "searching:search", "find the runs that hold some words, ids or addresses", purpose=True
    )
    flag("words", metavar="WORDS", nargs="+", help="a run must hold them all; quote a phrase")
    _filters(flag)
    flag("--limit", type=_count, metavar="N", help="default: 50")
    flag = commands.add("score", "searching:score", "attach feedback or a grade to a run", _RUN)
    flag("name", metavar="NAME", help="such as thumbs")
    flag("value", metavar="VALUE", help="a number, or true or false")
    flag("--comment", metavar="TEXT", default="", help="the reason for the score")
    flag("--step", help="score only this step: its number, or an event's id")


def _reading(commands: _Commands) -> None:
    flag = commands.add("show", "reading:show", "show what a run saw and did, step by step", purpose=True)
    flag("run", metavar="RUN", nargs="?", help=_RUN_OR_FILE)
    flag("--session", help="in place of RUN: every turn of this conversation")
    flag("--checklist", action="store_true", help="answer 15 questions on whether the run is reproducible")
    flag("--transcript", action="store_true", help="as plain text: each message and result once, and whole")
    flag("--all", action="store_true", help="fold nothing: every read, every message and every changed line")
    flag("--event", "--step", metavar="STEP", help=f"show one step whole: {_STEP}")
    flag = commands.add("verify", "checking:verify", "check that a run is unaltered, signed and complete", _RUN_OR_FILE)
    flag("--key", **_KEY)
    flag("--checkpoint", metavar="FILE", type=Path, help="also check the run against this checkpoint")
    flag = commands.add(
        "diff", "checking:diff", "compare two runs, and say what changed first", _RUN_OR_FILE, purpose=True
    )
    flag("other", metavar="RUN", help="the run to compare it with")
    flag = commands.add("export", "exporting:export", "write a run as one file, or many as a data set", purpose=True)
    flag("run", metavar="RUN", nargs="?", help=_RUN_OR_FILE)
    flag("--where", metavar="SQL", help="in place of RUN: every run that meets this condition on the `runs` view")
    flag("--session", help="in place of RUN: every turn of this conversation")
    flag("--sessions", action="store_true", help="with --where: take whole sessions; as chat, each is one conversation")
    flag("-o", "--output", metavar="FILE", type=Path, required=True, help="- for standard output")
    flag(
        "--format",
        choices=("bundle", "html", "mermaid", "prov", "jsonl", "csv", "parquet", "chat"),
        help="default: for a RUN, bundle, which other commands take in place of a run; for many, by the file's ending",
    )
    flag("--html", dest="format", action="store_const", const="html", help="one page, for an incident report")
    _complaint(flag, "with --html, for its diagnosis: ")


def _replaying(commands: _Commands) -> None:
    summary = "run your code again on a recording"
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
        flag(f"--{name}", metavar=_CODE, help=f"run this function on the recorded {what}")
    _steering(flag)
    flag("--fork-at", metavar="STEP", type=_count, help="with --live model: go live from this step")
    flag("--accept", metavar="TERMS", default="", help="compare only these: any of route,tools,verdict,cost=FACTOR")
    flag("--check-schedule", action="store_true", help="also let calls that overlapped end in other orders")
    flag("--partial", action="store_true", help="accept missing evidence, as a PARTIAL_REPLAY")
    flag("--as-released", action="store_true", help="run the source and the packages that the run had, not today's")
    flag("--allow-builds", action="store_true", help="with --as-released: also build packages that have no wheel")
    flag("--key", **_KEY)
    flag("--jobs", metavar="N", type=_count, help="with --where: replays at once; default: one a core")


def _complaint(flag: Callable[..., object], prefix: str = "") -> None:
    flag("--step", help=f"{prefix}the step that is wrong: {_STEP}")
    flag("--value", metavar="TEXT", help=f"{prefix}the value that is wrong")
    flag(
        "--good", metavar="SCORE", help=f"{prefix}compare with runs that have this score, such as reward or 'rating>=4'"
    )


def _steering(flag: Any) -> None:
    flag(
        "--rerun",
        metavar="TOOL",
        action="append",
        default=[],
        help="run this tool's present code; what it reads still comes from the recording",
    )
    flag("--live", metavar="NAME", action="append", default=[], help="call this tool, host or `model` for real")
    flag(
        "--double",
        metavar="TOOL=MODULE:FUNCTION",
        action="append",
        default=[],
        help="run this function in place of the tool",
    )
    flag(
        "--override",
        metavar="STEP=JSON",
        action="append",
        default=[],
        help="give a step, or a tool, this result instead",
    )
    flag("--allow-write", metavar="PATH", action="append", default=[], help="let the code write here")
    flag("--allow-exec", action="store_true", help="let the code start programs, inside the sandbox")
    flag(
        "--no-sandbox",
        action="store_true",
        help="do without the kernel's sandbox; Python's own calls are still blocked",
    )
    flag("--timeout", metavar="SECONDS", type=_count, default=600, help="for each replay; default: 600")


def _investigating(commands: _Commands) -> None:
    flag = commands.add("why", "why:why", "say where a step's values came from", _RUN_OR_FILE, purpose=True)
    flag("--step", help=f"{_STEP}; default: the outcome")
    flag = commands.add(
        "diagnose", "diagnosing:diagnose_command", "name the step where a run went wrong", _RUN_OR_FILE, purpose=True
    )
    _complaint(flag)
    flag(
        "--agent",
        metavar=_CODE,
        help="with --check and --live model: test by letting a live model take over at each step",
    )
    flag("--check", metavar=_CODE, help="is given each such outcome, and returns true if that is good")
    flag("--budget", metavar="CALLS", type=_count, default=500, help="the most calls of the live model; default: 500")
    _steering(flag)
    flag = commands.add(
        "impact", "impact:impact_command", "list the runs that met the same fault, and those it harmed", purpose=True
    )
    flag("thing", metavar="THING", nargs="?", help="a SHA-256 or its start, a memory item, a tool, or TOOL@VERSION")
    flag("--from", dest="origin", metavar="RUN:STEP", help="in place of THING: the step where the fault entered")
    flag("--cause", metavar="RUN", help="in place of THING: the first suspect that `diagnose` names for this run")
    _complaint(flag)
    flag("--suspect", type=_count, metavar="N", help="with --cause: start from the suspect in this place; default: 1")
    flag("--csv", metavar="FILE", nargs="?", const="-", help="with --from or --cause: list the side effects to undo")


def _watching(commands: _Commands) -> None:
    flag = commands.add("drift", "watching:drift", "list what has changed in how the agents behave")
    flag("--agent", metavar="NAME", default="", help="only the agent with this name")
    flag("--since", metavar="TIME", help="changes that began since then, such as 3d; default: the last 14 days of runs")
    flag = commands.add("evaluate", "evaluating:evaluate", "try an evaluator on recorded runs", purpose=True)
    flag("evaluator", metavar=_CODE, help="a function or a judge; or no_loop, no_invented_id or no_dropped_effect")
    flag(
        "--where", metavar="SQL", default="", help="the runs that meet this condition on the `runs` view; default: all"
    )
    flag("--limit", type=_count, metavar="N", help="only the newest N runs or sessions")
    flag("--against", metavar="SCORE", default="", help="compare with people's score, such as thumbs or 'rating>=4'")
    flag("--save", action="store_true", help="keep the results as scores")
    flag = commands.add("watch", "watching:watch", "score runs as they end, and alert on drift and monitors")
    flag(
        "--once", action="store_true", help="score what waits, make each check, and exit; with 1 if an alert is firing"
    )
    flag("--since", metavar="TIME", help="go back to this time; default: where it stopped, or else the last 24 hours")
    flag("--listen", **_LISTEN)


def _gating(commands: _Commands) -> None:
    flag = commands.add(
        "gate", "gating:gate_command", "try new code on recorded runs, and list what it changes", purpose=True
    )
    flag("--where", metavar="SQL", help="the runs that meet this condition on the `runs` view")
    many = {"action": "append", "default": []}
    flag(
        "--agent", metavar=f"[NAME=]{_CODE}", **many, help="the new code, for each agent; or give its command after --"
    )
    flag("--sessions", action="store_true", help="take whole sessions, and carry the code's state from turn to turn")
    flag(
        "--ignore", metavar="TOOL.ARGUMENT", **many, help="leave this free text out when calls are matched or compared"
    )
    flag("--borrow", metavar="TOOL", **many, help="answer a call that the session lacks from another run of its tenant")
    flag(
        "--samples",
        metavar="N",
        type=_count,
        help="run each N times, and unchanged code too, to tell change from chance",
    )
    flag(
        "--control", metavar=f"[NAME=]{_CODE}", **many, help="the unchanged code; default: each session's stored source"
    )
    flag("--same-prompt", action="store_true", help="the control is meant to have the candidate's prompt")
    flag("--evaluator", metavar=_CODE, **many, help="score both sides, and fail if the candidate is worse")
    flag("--model", metavar="[OLD=]NEW", **many, help="have the candidate ask this model; implies --live model")
    flag("--max-cost", metavar="DOLLARS", type=_dollars, help="stop at this spend; the same command then goes on")
    flag("--rate", metavar="N", type=_count, help="ask the model at most N times a minute")
    flag("--keep", metavar="FILE", type=Path, help="write these runs to one file, for --set")
    flag("--set", metavar="FILE", type=Path, help="in place of --where: gate the runs in this file, with no store")
    flag(
        "--expect",
        metavar="SQL|RUNS",
        action="append",
        default=[],
        help="the runs that may change: a condition, or their ids",
    )
    flag(
        "--expect-error", metavar="CLASS", action="append", default=[], help="those runs may now end in this exception"
    )
    flag(
        "--min-coverage",
        metavar="SHARE",
        type=_share,
        default=0.9,
        help="fail if fewer runs can be judged; default: 90%%",
    )
    flag("--trust-tools", action="store_true", help="do not check unedited tools by running them in the sandbox")
    flag(
        "--trust-library", metavar="NAME", action="append", default=[], help="do not doubt another use of this library"
    )
    flag("--trust-timing", action="store_true", help="do not doubt edits to time limits, deadlines or concurrency")
    flag(
        "--ignore-outcome", action="store_true", help="compare only side effects, as when a live model words the answer"
    )
    flag("--markdown", metavar="FILE", type=Path, help="write the table for a pull request")
    flag("--junit", metavar="FILE", type=Path, help="write a test report")
    flag("-o", "--output", metavar="FILE", type=Path, help="write a signed result, for `release promote --evidence`")
    _steering(flag)
    flag(
        "--jobs",
        metavar="N",
        type=_count,
        help="replays at once; default: one a core, or 8 with these options and a live model",
    )


def _querying(commands: _Commands) -> None:
    commands.add("sql", "querying:sql", "query runs, sessions, scores, calls and findings")(
        "query",
        metavar="QUERY",
        help="ClickHouse SQL on runs, sessions, scores, model_calls, tool_calls, side_effects, findings and more",
    )
    commands.add("report", "querying:report", "show how complete and replayable the runs are")(
        "--days", metavar="N", type=_count, help="only the last N days"
    )
    flag = commands.add("sidecar", "serving:sidecar", "record the runs of the Node.js services on this machine")
    flag(
        "--listen",
        metavar="ADDRESS",
        default="127.0.0.1:4319",
        help="[HOST]:PORT on loopback, or a socket's path; default: 127.0.0.1:4319",
    )
    commands.add("mcp", "serving:mcp", "serve the evidence to a coding assistant, on standard input and output")
    flag = commands.add("serve", "serving:serve", "serve the web console, and take OpenTelemetry traces")
    flag("--host", default="127.0.0.1", help="default: 127.0.0.1; any other needs tokens")
    flag("--port", type=int, default=4318, help="default: 4318")
    flag("--listen", metavar="[HOST:]PORT", help="both at once, as `process` takes them")
    flag("--grpc-port", type=int, metavar="PORT", help="for OTLP over gRPC (default: 4317, unless --port is given)")
    flag = commands.add(
        "rebuild", "querying:rebuild_command", "fill ClickHouse again from the evidence; raises no alert"
    )
    flag("--from-archive", action="store_true", help="read the object store, which has every run, and not Kafka")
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
    flag("--reason", metavar="TEXT", required=True, help="why it is thought safe")
    flag("--evidence", metavar="NAME=FILE", action="append", default=[], help="a test, benchmark or canary report")
    flag = release.add(
        "checkout", "releases:checkout_run", "restore a run's source into a new folder", _RUN_OR_FILE, purpose=True
    )
    flag("folder", metavar="FOLDER", type=Path, help="where to put it")
    flag("--repo", metavar="FOLDER", type=Path, default=Path(), help="a clone that has the commit; default: here")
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
    commands.add("ship", "operating:ship", "send Kafka the events that still wait on this machine")(
        "--follow", action="store_true", help="keep going, as a sidecar"
    )
    flag = commands.add("process", "operating:process", "run a worker, which checks, signs and stores runs")
    flag("--engine", choices=("faust", "confluent"), default="faust", help="default: faust; confluent takes less CPU")
    flag("--listen", **_LISTEN)
    commands.add("alerts", "operating:alerts", "send violations to Alertmanager, Slack or a webhook")(
        "--listen", **_LISTEN
    )
    flag = commands.add(
        "dead-letters", "operating:dead_letters_command", "list the Kafka records that no worker could read"
    )
    flag("--redrive", action="store_true", help="send back those that can now be read")
    commands.add("seal", "operating:seal", "check and sign a run now, whatever its size", _RUN)


def _governing(commands: _Commands) -> None:
    flag = commands.add("audit", "governing:audit_command", "check every stored run, and look for faults across runs")
    flag(
        "--checkpoint",
        metavar="FILE",
        action="append",
        default=[],
        type=Path,
        help="check against this; several go oldest first",
    )
    flag("--across-runs", action="store_true", help="only look across runs, which needs just ClickHouse")
    flag("--every", metavar="SECONDS", type=_count, help="repeat for ever, as the periodic auditor")
    flag = commands.add("checkpoint", "governing:checkpoint", "sign a list of all runs, so that a later deletion shows")
    flag("-o", "--output", metavar="FILE", type=Path, required=True, help="where to write it")
    flag("--after", metavar="FILE", type=Path, help="extend this earlier checkpoint")
    dry_run = {"action": "store_true", "help": "only say what would happen"}
    commands.add("retain", "governing:retain", "delete old runs' content, as the `retention` setting says")(
        "--dry-run", **dry_run
    )
    commands.add("hold", "governing:hold", "keep a run from being erased or losing content", _RUN, purpose=True)(
        "--lift", action="store_true", help="end the hold"
    )
    flag = commands.add("erase", "governing:erase", "erase runs for good, leaving a signed record", purpose=True)
    flag("run", metavar="RUN", nargs="?", help=_RUN)
    flag("--subject", help="every run that holds this person's data")
    flag("--tenant", help="every run of this tenant; with --subject, only within it")
    flag("--dry-run", **dry_run)
    keys = _Commands(commands.group("keys", "manage signing keys, encryption keys and console tokens"), required=True)
    keys.add("public", "keys:public", "print the public signing key, making the pair if there is none")
    flag = keys.add("rotate", "keys:rotate", "make a new signing key; the old one stays trusted")
    flag("--tenant", help="make a new encryption key for this tenant instead")
    flag = keys.add("reencrypt", "keys:reencrypt", "write a tenant's objects again, under its present key")
    flag("name", metavar="TENANT", help="the tenant's name")
    keys.add("trust", "keys:trust", "trust a public key")(
        "file", metavar="FILE", type=Path, help="as `keys public` prints it"
    )
    keys.add("encrypt", "keys:encrypt", "encrypt new runs, under a key for each tenant")
    flag = keys.add("tenant", "keys:tenant", "write a keys folder and ClickHouse row policies for one tenant's readers")
    flag("name", metavar="TENANT", help="the tenant's name")
    flag("-o", "--output", metavar="FOLDER", type=Path, required=True, help="where to write them")
    flag = keys.add("token", "keys:token", "make a console token, and print the settings that admit it")
    flag("name", metavar="NAME", help="who holds it, for the access log")
    flag("--tenant", default="default", help="the only tenant that it may see")
    flag(
        "--role",
        action="append",
        choices=("metadata", "payloads", "ingest", "scores"),
        required=True,
        help="what it may do; may be repeated",
    )
