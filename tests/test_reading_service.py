"""The reading service holds every read to the asker's roles and tenants, and nothing reads around it."""

import ast
import inspect
from collections import defaultdict

import pytest

from backtrail.deployment import open_deployment
from backtrail.deployment.reader import NoMatchError
from backtrail.errors import InputError
from backtrail.forensics.evaluating.history import Question
from backtrail.forensics.reports.replays import kept_replay
from backtrail.governance.releases import releases
from backtrail.producers.log.writer import Writer, value_content
from backtrail.queries.filters import RunFilter
from backtrail.reading.asker import Asker, NotAllowedError
from backtrail.reading.browsing import Browsing
from backtrail.reading.lists import Wanted
from backtrail.reading.opened_runs import OpenedRuns
from backtrail.schemas.bodies import Comparison, GateResult
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.settings import load_settings
from tests.support import ROOT, python

ROLES = ("metadata", "payloads", "scores", "ingest")
AGENT = """
import backtrail
from backtrail.cli.main import run as command

for tenant in ("acme", "globex"):
    with backtrail.run("ask", name=f"{tenant}-desk", tenant=tenant, session="chat", release=f"{tenant}-1") as run:
        run.outcome = backtrail.tool(lambda: f"secret of {tenant}", name="look_up")()
        backtrail.score(run.id, "thumbs", 0, comment=f"secret of {tenant}")
    command(["replay", run.id])
    command(["release", "promote", f"{tenant}-1", "--to", "production", "--reason", f"secret of {tenant}"])
"""


class Stored:
    """One tenant's run, and the records about it."""

    def __init__(self, deployment, tenant):
        self.tenant, journal = tenant, deployment.journal
        (self.key,) = deployment.store.keys(tenant, StreamKind.RUN)
        (self.replay,) = deployment.store.keys(tenant, StreamKind.REPLAY)
        (self.release,) = (release for release in releases(deployment) if release.tenant == tenant)
        with journal.spooling() as sink:
            runs = value_content("runs", [self.key.run_id], None, 0)
            self.gate = journal.record(sink, tenant, StreamKind.GATE, GateResult(self.release.id), [runs])
            rows = Writer(StreamKey.of(tenant, StreamKind.COMPARISON, self.key.run_id, self.gate.names[-1]), sink, None)
            rows.emit(Comparison(self.key.run_id), [value_content("rows", {"why": f"secret of {tenant}"}, None)])
            rows.close()
        with OpenedRuns(deployment).open(self.key) as self.run:
            assert kept_replay(deployment.reader.verify(self.replay).graph).report


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "app.py").write_text(AGENT)
    python("app.py", cwd=folder, env={"BACKTRAIL_HOME": str(folder / "home")})
    deployment = open_deployment(load_settings({"BACKTRAIL_HOME": str(folder / "home")}))
    deployment.catch_up()
    stored = [Stored(deployment, tenant) for tenant in ("acme", "globex")]
    deployment.catch_up()
    return deployment, *stored


def reading(deployment, roles=ROLES, tenants=("acme",), **more):
    asker = Asker(name=more.pop("name", "ann"), roles=roles, tenants=tenants and frozenset(tenants), **more)
    return Browsing(deployment, asker, _cache=OpenedRuns(deployment))


def content_of(verified):
    return [event.raw for event in (*verified.graph.events, *verified.evidence.events)]


def opened(read, key, payloads):
    with read.opened(key, payloads=payloads) as run:
        return content_of(run.verified)


def figures(read):
    with read.figures() as each:
        return (
            each.overview().by_release(9),
            each.report(0),
            each.latest_gates(9),
            each.releases_never_run(9),
            each.firing(9),
        )


# Each read, with the role that it needs. The first table names something of one tenant, and the second names nothing.
OF_ONE = {
    "resolve": ("metadata", lambda read, of: read.resolve(of.key.run_id[:10])),
    "resolve with a tenant": ("metadata", lambda read, of: read.resolve(str(of.key))),
    "resolve_pasted": ("metadata", lambda read, of: read.resolve_pasted(*of.key)),
    "verified": ("payloads", lambda read, of: content_of(read.verified(of.key))),
    "verified unlogged": ("metadata", lambda read, of: content_of(read.verified(of.key, action=None))),
    "opened": ("payloads", lambda read, of: opened(read, of.key, True)),
    "opened unlogged": ("metadata", lambda read, of: opened(read, of.key, False)),
    "with_tasks": ("payloads", lambda read, of: read.with_tasks([{**of.key._asdict(), "erased": False}])),
    "finder": ("payloads", lambda read, of: read.finder(of.tenant).search(["secret"], RunFilter(), 9)),
    "history": ("payloads", lambda read, of: read.history(of.run).run_id),
    "scores": ("metadata", lambda read, of: read.scores(of.key)),
    "add_score": ("scores", lambda read, of: read.add_score(of.key, name="tone", value=1)),
    "add_score_and_wait": ("scores", lambda read, of: read.add_score_and_wait(of.key, None, name="pace", value=1)),
    "withdraw_score": ("scores", lambda read, of: read.withdraw_score(of.key, None, name="x", author="ann", time="")),
    "recorded": ("payloads", lambda read, of: read.recorded(of.run.verified)),
    "audits": ("metadata", lambda read, of: read.audits(of.key)),
    "replays": ("metadata", lambda read, of: [(each.event.raw, each.report) for each in read.replays(of.key)]),
    "replay": ("payloads", lambda read, of: read.replay(of.replay)),
    "gate": ("metadata", lambda read, of: read.gate(of.gate)),
    "gate_rows": ("metadata", lambda read, of: read.gate_rows(of.gate, [of.key.run_id])),
    "release": ("metadata", lambda read, of: read.release(of.tenant, of.release.id)),
    "find_release": ("metadata", lambda read, of: read.find_release(f"{of.tenant}-1")),
    "find_release by its run": ("metadata", lambda read, of: read.find_release(of.key.run_id)),
    "damage_to_source": ("metadata", lambda read, of: read.damage_to_source(of.run.graph)),
    "linked": ("metadata", lambda read, of: read.linked(of.run.graph)),
    "changed_words": ("payloads", lambda read, of: read.changed_words(of.release, of.release)),
    "promotions": ("metadata", lambda read, of: read.promotions(of.release)),
    "within": ("metadata", lambda read, of: read.within(of.tenant).runs(RunFilter(), 9)),
}
ACROSS = {
    "resolve latest": ("metadata", lambda read: read.resolve("latest")),
    "runs": ("metadata", lambda read: read.runs(RunFilter(), 9)),
    "page_of_runs": ("metadata", lambda read: read.page_of_runs(RunFilter())),
    "search": ("payloads", lambda read: read.search(["secret"], RunFilter(), 9)),
    "find": ("metadata", lambda read: read.find(Wanted(q="chat"))),
    "verified_turns": ("payloads", lambda read: list(read.verified_turns("chat")[1])),
    "turns": ("metadata", lambda read: read.turns("chat")),
    "releases": ("metadata", lambda read: read.releases()),
    "report": ("metadata", lambda read: read.report()),
    "drift": ("metadata", lambda read: (read.drift(), read.runs(RunFilter(), 9))),
    "vetted_sql": ("metadata", lambda read: read.vetted_sql("SELECT * FROM runs", 9)),
    "export": ("payloads", lambda read: list(read.export(RunFilter(), "jsonl"))),
    "export_found": ("payloads", lambda read: list(read.export_found(Wanted(q="secret"), "jsonl", sessions=True))),
    "figures": ("metadata", figures),
    "downstream_of": ("metadata", lambda read: read.downstream_of("look_up")),
}
SQL = {
    "sql": lambda read: read.sql("SELECT * FROM runs"),
    "export where": lambda read: list(read.export("true", "csv")),
    "runs_where": lambda read: read.runs_where("true"),
    "evaluate": lambda read: read.evaluate(Question(spec="no_loop")).rows,
}


def test_the_tables_above_name_every_read():
    public = {name for name, _ in inspect.getmembers(Browsing, inspect.isfunction) if not name.startswith("_")}
    assert public - {"for_purpose"} == {name.split()[0] for name in (*OF_ONE, *ACROSS, *SQL)}


@pytest.mark.parametrize("name", [*OF_ONE, *ACROSS])
def test_a_read_needs_its_role_and_gives_no_payload_without_that_role(world, name):
    deployment, acme, _ = world
    role, call = OF_ONE.get(name) or ACROSS[name]
    about = [acme] if name in OF_ONE else []
    others = [each for each in ROLES if each != role and (role, each) != ("metadata", "payloads")]
    with pytest.raises(NotAllowedError, match=role):
        call(reading(deployment, others), *about)
    answer = repr(call(reading(deployment, [role]), *about))
    assert role == "payloads" or "secret" not in answer


@pytest.mark.parametrize("name", OF_ONE)
def test_another_tenants_run_or_record_does_not_exist(world, name):
    deployment, _, globex = world
    with pytest.raises(NoMatchError):
        OF_ONE[name][1](reading(deployment), globex)


@pytest.mark.parametrize("name", [*ACROSS, *SQL])
def test_a_read_across_runs_keeps_to_the_askers_tenant(world, name):
    deployment, acme, globex = world
    call = SQL.get(name) or ACROSS[name][1]
    answer = repr(call(reading(deployment, is_operator=name in SQL)))
    assert acme.key.run_id in answer or acme.release.id in answer
    assert not any(text in answer for text in ("globex", globex.key.run_id, globex.release.id))


def test_a_search_box_without_the_role_does_not_reveal_which_runs_hold_a_word(world):
    totals = [reading(world[0], [role]).find(Wanted(q="secret")).total["runs"] for role in ("payloads", "metadata")]
    assert totals == [1, 0]


def test_sql_is_refused_to_every_token(world):
    for call in SQL.values():
        with pytest.raises(NotAllowedError, match="own credentials"):
            call(reading(world[0]))


def test_an_asker_of_several_tenants_lists_one_at_a_time_and_never_all(world):
    deployment, acme, globex = world
    read = reading(deployment, tenants=("acme", "initech"))
    with pytest.raises(InputError, match="name one of your tenants: acme, initech"):
        read.runs(RunFilter(), 9)
    with pytest.raises(InputError, match="name one of your tenants"):
        read.resolve(globex.key.run_id)
    assert read.within("acme").resolve("latest") == read.resolve(str(acme.key)) == acme.key
    assert reading(deployment, tenants=None).resolve("latest") == globex.key


def test_the_settings_tenant_holds_whoever_asks(world):
    deployment, acme, globex = world
    read = reading(open_deployment(deployment.settings.model_copy(update={"tenant": "acme"})), tenants=None)
    assert [row["run_id"] for row in read.runs(RunFilter(), 9)] == [acme.key.run_id]
    with pytest.raises(NoMatchError):
        read.scores(globex.key)


def test_each_read_that_gives_a_payload_is_logged_under_the_asker(world):
    deployment, acme, _ = world
    names = ("verified", "opened", "with_tasks", "finder", "scores", "replays", "replay", "gate_rows", "promotions")
    for name in (*names, "opened unlogged", "release"):
        OF_ONE[name][1](reading(deployment, name=name).for_purpose("ticket 7"), acme)
    deployment.catch_up()
    logged = reading(deployment, is_operator=True).sql("SELECT actor FROM access_log WHERE purpose = 'ticket 7'")
    assert {row["actor"] for row in logged} == set(names)


def test_a_run_is_given_with_its_payloads_logged_as_asked_and_checked_against_the_keys_given(world):
    deployment, acme, _ = world
    read = reading(deployment).for_purpose("ticket 8")
    graph = read.verified(acme.key, action="export").graph
    assert graph.value(graph.outcome, "result") == "secret of acme"
    deployment.catch_up()
    logged = reading(deployment, is_operator=True).sql("SELECT action FROM access_log WHERE purpose = 'ticket 8'")
    assert logged == [{"action": "export"}]
    assert read.verified(acme.key, trust=deployment.keyring.trust()).intact


def test_a_score_is_the_askers_and_a_release_is_found_by_its_whole_id(world):
    deployment, acme, _ = world
    read = reading(deployment, name="ann")
    read.add_score(acme.key, name="tone", value=1)
    deployment.catch_up()
    assert [score.author for score in read.scores(acme.key) if score.name == "tone"] == ["ann"]
    assert (read.release("acme", acme.release.id).id, read.release("acme", "../globex")) == (acme.release.id, None)
    assert [promotion["reason"] for promotion in read.promotions(acme.release)] == ["secret of acme"]


PARTS_THAT_READ = {"reader", "store", "blobs", "warehouse", "runs", "summaries"}
FUNCTIONS_THAT_READ = {
    *("Finder", "Overview", "Warehouse", "RunStore", "RunReader", "scores_of", "add_score", "replays_of", "kept_rows"),
    *("find_release", "load_release", "releases", "promotions", "runs_where", "find_runs", "fleet_report"),
}
# These write or operate, and look only at their own work: the demo's runs, an import's earlier spans, keys and seals.
OPERATING = {"cli/demo.py", "cli/importing.py", "cli/keys.py", "cli/operating.py"}


def reads_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_of_a_deployment = ast.unparse(node.value).removesuffix("()").endswith("deployment")
            if is_of_a_deployment and node.attr in PARTS_THAT_READ:
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in FUNCTIONS_THAT_READ:
            yield node.func.id


def test_commands_the_console_and_the_client_read_only_through_the_service():
    package, found = ROOT / "backtrail", defaultdict(list)
    for path in (package / "client.py", *package.glob("cli/**/*.py"), *package.glob("console/**/*.py")):
        if (name := str(path.relative_to(package))) not in OPERATING:
            for read in reads_in(path.read_text()):
                found[name].append(read)
    assert found == {}, "use backtrail.reading; in a command, `reading_of(deployment, arguments)`"
    assert list(reads_in("Finder(d, None); self._deployment.store.load(key)")) == ["Finder", "self._deployment.store"]


@pytest.mark.parametrize("tenant", [None, "acme"])
def test_an_operator_has_every_role_within_the_settings_tenant(tenant):
    operator = Asker.operator(load_settings().model_copy(update={"tenant": tenant, "actor": "ann"}))
    assert (operator.name, set(operator.roles), operator.is_operator) == ("ann", set(ROLES), True)
    assert (operator.may_see("acme"), operator.may_see("globex")) == (True, tenant is None)
