"""The gate does not call a run the same when a side effect differs in something other than its arguments."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.replaying import assert_replays_in_full, doubts_of_the_gate, edit_app, reasons, record_app
from tests.support import cli, http_server, python, sql

SHOP = """
    import json, os, pathlib, queue, sqlite3, subprocess, tempfile, unittest.mock, urllib.request
    import pandas, rates
    from rates import FEE

    NEW = False
    def to_cents(dollars): return dollars * rates.cents()
    def unused(): return 1

    @backtrail.tool(effect=True)
    def send(path): pass
    @backtrail.tool(effect=True)
    def pay(dollars): return to_cents(dollars)
    @backtrail.tool
    def fee(): return FEE
    @backtrail.tool
    def download(path): pathlib.Path(path).write_text("fetched")
    @backtrail.tool
    def look(): pass
    @backtrail.tool
    def send_email(to): pass
    @backtrail.tool
    def diary(): write("a.db", isolation_level=None)
    class Till:
        def rounded(self): return 7
        def other(self): return 1
        @backtrail.tool
        def total(self): return self.rounded()

    HANDLERS, LIMITS, CART, SENT = {}, {}, {}, []
    LIMITS["day"] = 11
    SETTINGS = json.load(open("settings.json"))
    def handler(function): HANDLERS[function.__name__] = function
    @handler
    def card(): return 13
    @backtrail.tool
    def dispatch(how): return HANDLERS[how]()
    @backtrail.tool
    def limit(): return LIMITS["day"]
    @backtrail.tool
    def currency(): return SETTINGS["currency"]
    @backtrail.tool
    def letter(name): return open(f"{name}.txt").read()
    @backtrail.tool(effect=True)
    def check_out(): SENT.append(CART["cents"])
    def buy(cents): CART["cents"] = cents; check_out()
    def refund_to(customer):
        refunds = []
        @backtrail.tool(effect=True)
        def refund(): refunds.append(customer)
        refund(); refund()

    with open("fees.json") as file: FEES = json.load(file)
    IS_LIVE = False
    if IS_LIVE: API = "live"
    else: API = "sandbox"
    def configure(cap):
        global CAP
        CAP = cap
    configure(21)
    class Order:
        MOST = 23
    class Bank:
        RATE = 25
        @backtrail.tool
        def rate(self): return self.RATE
    @backtrail.tool
    def postage(): return FEES["post"]
    @backtrail.tool
    def endpoint(): return API
    @backtrail.tool
    def cap(): return CAP
    @backtrail.tool
    def order(what: Order): pass
    @backtrail.tool
    def tax():
        import taxes
        return taxes.RATE
    @backtrail.tool(version="1")
    def pinned(): return 27

    class Desk:
        def __init__(self, branch): self.branch = branch
        def close_day(self): return post(Note=self.branch)

    class Sender:
        def _send(self): return 31
    class Mailer(Sender):
        @backtrail.tool
        def mail(self): return self._send()
    class Payments:
        def capture(self): return 33
        def unused(self): return 35
    class Checkout:
        def __init__(self, client): self.client = client
        @backtrail.tool
        def settle(self): return self.client.capture()
    class Ledger:
        def book(self): return 37
    LEDGER = None
    def start_up():
        global LEDGER
        LEDGER = Ledger()
    @backtrail.tool
    def balance(): return LEDGER and LEDGER.book()
    def with_rule(handed):
        @backtrail.tool
        def apply(): return handed()
        return apply()
    def rule(): return 39
    import contextvars, functools, pydantic, sqlalchemy.event, sqlalchemy.orm
    @sqlalchemy.event.listens_for(sqlalchemy.orm.Session, "before_flush")
    def add_a_fee(*_): return 41
    Session = sqlalchemy.orm.Session
    @backtrail.tool
    def save(): Session()
    @functools.singledispatch
    def as_text(value): pass
    @as_text.register
    def _(value: int): return 43
    @backtrail.tool
    def label(): return as_text(1)
    class Refund(pydantic.BaseModel):
        cents: int = 1
        @pydantic.field_serializer("cents")
        def in_dollars(self, cents): return 45
    @backtrail.tool
    def submit(refund): return refund.model_dump()
    ACCOUNT = contextvars.ContextVar("account")
    @backtrail.tool(effect=True)
    def debit(): return ACCOUNT.get()
    def debit_from(account): ACCOUNT.set(account); debit()
    import importlib, sys
    @backtrail.tool(effect=True)
    def pay_by(name): return importlib.import_module(name).RATE
    @backtrail.tool(effect=True)
    def run_job(): subprocess.run([sys.executable, "job.py"], check=True)
    import bank
    bank.IS_DRY = True
    bank.configure("usd")
    @functools.cache
    def config(): return json.loads(pathlib.Path(__file__).with_name("config.toml").read_text())
    @backtrail.tool
    def surcharge(): return config()
    @functools.cache
    def template(name): return pathlib.Path("templates", name).read_text()
    @backtrail.tool
    def greet(name): return template(name)
    @backtrail.tool
    def route(how): return getattr(bank, f"by_{how}")()
    @backtrail.tool
    def wire(): return bank.IS_DRY
    @backtrail.tool
    def exchange(): return bank.currency()
    import jinja2, starlette.background
    MOST, QUOTAS = 0, {}
    def load_quotas(): QUOTAS.update(day=51)
    @backtrail.tool
    def most(): return MOST
    @backtrail.tool
    def quota(): return QUOTAS.get("day")
    LETTERS = jinja2.Environment(loader=jinja2.FileSystemLoader("emails"))
    @backtrail.tool
    def render(): return LETTERS.get_template("sorry.html").render()
    @backtrail.tool
    def cancel(name="cancel"): return open(f"{name}.sql").read()
    class Parcel:
        def total(self): return self.fee()
        def fee(self): return 0
    class Express(Parcel): pass
    @backtrail.tool
    def bill(parcel): return parcel.total()
    if __name__ == "__main__":
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--most", default=53)
        MOST = parser.parse_args().most
        print("Starting")
    CEILING = 55
    def capped(function): return functools.wraps(function)(lambda cents: function(min(cents, CEILING)))
    @capped
    def transfer(cents): pass
    @backtrail.tool
    def repay(): transfer(100)
    class Guard:
        def twice(self, function): return functools.wraps(function)(lambda: function() or 57)
    GUARD = Guard()
    @backtrail.tool
    @GUARD.twice
    def guarded(): pass
    def listed(function): HANDLERS[function.__name__] = function; return function
    @backtrail.tool
    @listed
    def only_listed(): pass
    import decimal, filters
    from html import escape
    import pickle as codec
    @backtrail.tool
    def quote(): return escape("O'Neil")
    @backtrail.tool
    def pack(): return len(codec.dumps(1))
    @backtrail.tool
    def halve(): return str(round(decimal.Decimal("2.5")))
    def prepare():
        days = 59
        bank.set_terms(days)
        decimal.getcontext().rounding = "ROUND_UP"
    @backtrail.tool
    def due(): return bank.terms()
    @backtrail.tool
    def price_tag(): return bank.TAGS.from_string("{{ 5 | money }}").render()
    import collections, types
    BUS = collections.defaultdict(list)
    def when(topic): return lambda listener: BUS[topic].append(listener)
    @when("paid")
    def thank(): return 61
    @backtrail.tool
    def announce(): return [listener() for listener in BUS["paid"]]
    TERMS = None
    def read_terms(): return 63
    def boot():
        global TERMS
        TERMS = read_terms()
    @backtrail.tool
    def small_print(): return TERMS
    def with_settings(settings):
        @backtrail.tool
        def levy(): return settings.fee
        return levy
    @backtrail.tool
    def export(): pandas.DataFrame({"n": [1]}).to_parquet("export.parquet")
    OUTBOX, SIMPLE = queue.Queue(), queue.SimpleQueue()

    def write(name, **options): sqlite3.connect(name, **options).execute("INSERT INTO t VALUES (1)")
    def read(name): sqlite3.connect(name).execute("SELECT n FROM t").fetchall()
    class Catalogue:
        @backtrail.tool
        def price(self): return self.market
    def price_in(market):
        catalogue = Catalogue()
        catalogue.market = market
        catalogue.price()
    def store(*rows): pandas.DataFrame({"n": rows}).to_sql("t", sqlite3.connect("a.db"), if_exists="append", index=False)
    def in_temporary_file(use, text=""):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "invoice").write_text(text)
            use(os.path.join(folder, "invoice"))
    def within(folder):
        os.chdir(folder); subprocess.run(["rm", "-f", "x"]); os.chdir("..")
    @backtrail.tool(effect=True)
    def deploy(): os.system("true")
    def deploy_to(target, **more):
        with unittest.mock.patch.dict(os.environ, TARGET=target, **more): deploy()
    @backtrail.tool
    def lint():
        os.environ["STRICT"] = "1"; os.system("true"); del os.environ["STRICT"]
    def post(**headers): urllib.request.urlopen(urllib.request.Request(os.environ["URL"], b"{}", headers)).read()

    WORK = {
        "temporary files": lambda: in_temporary_file(send, "pay 9" if NEW else "pay 1"),
        "cp has": lambda: in_temporary_file(lambda path: os.system(f"cp {path} sent"), "pay 9" if NEW else "pay 1"),
        "same database": lambda: write("b.db" if NEW else "a.db", isolation_level=None),
        "folder of its database": lambda: write("b/a.db" if NEW else "a/a.db", isolation_level=None),
        "not the same database": lambda: read("b.db" if NEW else "a.db"),
        "same folder of its database": lambda: read("b/a.db" if NEW else "a/a.db"),
        "value of self.market": lambda: price_in("us" if NEW else "eu"),
        "same variable TARGET": lambda: deploy_to("production" if NEW else "staging"),
        "same variable DRY_RUN": lambda: deploy_to("staging", **({} if NEW else {"DRY_RUN": "1"})),
        "harmless: a tool sets its program's variable": lambda: lint(),
        "header x-tenant-key": lambda: post(**{"X-Tenant-Key": "globex" if NEW else "acme"}),
        "header x-auth-role": lambda: post(**{"X-Auth-Role": "admin" if NEW else "support"}),
        "header x-session-user": lambda: post(**{"X-Session-User": "bob" if NEW else "ann"}),
        "harmless: a signed time": lambda: post(**{"X-Auth-Timestamp": str(int(NEW)), "X-Auth-Pass": os.urandom(4).hex()}),
        "harmless: a key is renewed": lambda: post(**{"X-Admin-Key": f"k{int(NEW)}{os.urandom(16).hex()}"}),
        "header retain-until-date": lambda: post(**{"Retain-Until-Date": "2027-01-02" if NEW else "2034-01-01"}),
        "autocommit": lambda: write("a.db", isolation_level="" if NEW else None),
        "current folder": lambda: within("b" if NEW else "a"),
        "standard input": lambda: subprocess.run(["true"], stdin=open("b/f" if NEW else "a/f")),
        "variables": lambda: subprocess.run(["true"], env=os.environ | {"DRY_RUN": "0" if NEW else "1"}),
        "header account": lambda: post(Account="b" if NEW else "a"),
        "other rows": lambda: store(9 if NEW else 1),
        "no longer writes": lambda: NEW or store(1),
        "send_email is no longer called": lambda: NEW or send_email("ann"),
        "diary is no longer called": lambda: NEW or diary(),
        "code of pay": lambda: pay(5),
        "code of fee": lambda: fee(),
        "code of total": lambda: Till().total(),
        "code of dispatch": lambda: dispatch("card"),
        "code of limit": lambda: limit(),
        "code of currency": lambda: currency(),
        "code of letter": lambda: letter("mail"),
        "code of postage": lambda: postage(),
        "code of endpoint": lambda: endpoint(),
        "code of cap": lambda: cap(),
        "code of order": lambda: order(None),
        "code of rate": lambda: Bank().rate(),
        "code of tax": lambda: tax(),
        "code of pinned": lambda: pinned(),
        "code of mail": lambda: Mailer().mail(),
        "code of self.client": lambda: Checkout(Payments()).settle(),
        "code of balance": lambda: balance(),
        "code of handed": lambda: functools.partial(with_rule, rule)(),
        "code of save": lambda: save(),
        "code of label": lambda: label(),
        "code of refund": lambda: submit(Refund()),
        "code of surcharge": lambda: surcharge(),
        "code of greet": lambda: greet("hello"),
        "code of route": lambda: route("card"),
        "code of wire": lambda: wire(),
        "code of exchange": lambda: exchange(),
        "code of most": lambda: most(),
        "code of quota": lambda: (load_quotas(), quota()),
        "code of render": lambda: render(),
        "code of cancel": lambda: cancel(),
        "code of parcel": lambda: bill(Express()),
        "background task": lambda: NEW and starlette.background.BackgroundTask(pay, 5) and False,
        "code of quote": lambda: quote(),
        "code of pack": lambda: pack(),
        "code of halve": lambda: halve(),
        "code of due": lambda: due(),
        "code of price_tag": lambda: price_tag(),
        "code of announce": lambda: announce(),
        "code of small_print": lambda: small_print(),
        "code of levy": lambda: with_settings(types.SimpleNamespace(fee=65))(),
        "have changed places": lambda: (look(), send("a")) if NEW else (send("a"), look()),
        "look and tool send": lambda: (send("a"), look()) if NEW else (look(), send("a")),
        "export is no longer called": lambda: NEW or export(),
        "code of repay": lambda: repay(),
        "code of guarded": lambda: guarded(),
        "harmless: it is in a registry with a tool that changes": lambda: only_listed(),
        "header tenant-id": lambda: post(**{"Tenant-Id": f"{int(NEW)}f2b8c1e-1111-4222-8333-444455556666"}),
        "same header idempotency-key": lambda: post(**({} if NEW else {"Idempotency-Key": os.urandom(16).hex()})),
        "code of pay_by": lambda: pay_by("provider"),
        "job_rules.py has changed": lambda: run_job(),
        "ship.sh has changed": lambda: os.system("cd a && sh ship.sh 1"),
        "harmless: a script is only named": lambda: subprocess.run(["touch", "-c", "a/ship.sh"]).returncode,
        "value of ACCOUNT": lambda: debit_from("us" if NEW else "eu"),
        "work on a queue": lambda: NEW and OUTBOX.put_nowait("refund"),
        "queue that outlives": lambda: NEW and SIMPLE.put_nowait("refund"),
        "harmless: it takes what it queued": lambda: (OUTBOX.put(1), OUTBOX.get(), queue.Queue().put(1)),
        "shop.cfg was served as it was": lambda: len(open("shop.cfg").read()),
        "value of self.branch": lambda: functools.partial(Desk, "b" if NEW else "a")().close_day(),
        "value of CART": lambda: buy(9 if NEW else 1),
        "value of customer": lambda: functools.partial(refund_to, "bo" if NEW else "ann")(),
        "header idempotency-key": lambda: post(**{"Idempotency-Key": "refund" if NEW else "refund-7"}),
        "harmless: a tool keeps its own records": lambda: (buy(1), buy(1), refund_to("cy")),
        "harmless: a key drawn for one request": lambda: post(**{"Idempotency-Key": os.urandom(16).hex()}),
        "harmless: a tool fills the file": lambda: in_temporary_file(lambda path: (download(path), send(path))),
        "harmless: a request's own id": lambda: post(**{"X-Request-Id": os.urandom(8).hex()}),
        "harmless: a read is left out": lambda: NEW or look(),
    }

    @backtrail.agent(session=lambda name: name)
    def main(name): WORK[name]()
"""

BANK = """
IS_DRY, _currency = True, None
def configure(currency):
    global _currency
    _currency = currency
def currency(): return _currency
def by_card(): return 47
import jinja2
TAGS, _days = jinja2.Environment(), 0
def set_terms(days):
    global _days
    _days = days
def terms(): return _days
"""
FILTERS = """
from bank import TAGS
def money(cents): return cents / 100
TAGS.filters["money"] = money
"""


@pytest.fixture
def shop(module, monkeypatch):
    for name in "ab":
        Path(name).mkdir()
        Path(name, "f").write_text(name)
        for path in (f"{name}.db", f"{name}/a.db"):
            with closing(sqlite3.connect(path)) as database:
                database.execute("CREATE TABLE t (n)")
    monkeypatch.setenv("BACKTRAIL_TOOLS", '["app:Desk.close_day"]')
    Path("settings.json").write_text('{"currency": "usd"}')
    Path("fees.json").write_text('{"post": 2}')
    Path("shop.cfg").write_text("open")
    module("RATE = 19", "taxes")
    module("RATE = 1", "provider")
    module(BANK, "bank")
    module(FILTERS, "filters")
    Path("templates").mkdir()
    Path("templates/hello").write_text("Hello")
    Path("config.toml").write_text("1")
    Path("emails").mkdir()
    Path("emails/sorry.html").write_text("Sorry")
    Path("cancel.sql").write_text("DELETE FROM t WHERE n = 1")
    Path("job.py").write_text("import job_rules")
    Path("job_rules.py").write_text("CENTS = 1")
    Path("a/ship.sh").write_text("true")
    Path("mail.txt").write_text("On its way")
    monkeypatch.setenv("BACKTRAIL_RELEASE_FILES", '["mail.txt"]')
    module("FEE = 3\ndef cents(): return 100", "rates")
    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        monkeypatch.setenv("URL", url)
        module(SHOP)
        python("-c", "import app; app.config(); app.template('hello'); list(map(app.main, app.WORK))")
    return {row["run_id"]: row["session"] for row in cli("runs", "--json").json}


def test_each_such_difference_makes_the_run_unknown_and_nothing_else_does(shop, module):
    def gate():
        return cli("gate", "--where", "true", "--agent", "app:main", "--json").json

    edit_app("def unused(): return 1", "def unused(): return 2")
    edit_app("def other(self): return 1", "def other(self): return 2")
    edit_app("return 35", "return 36")
    edit_app("Starting", "Ready")
    edit_app("rates.cents()", "rates.cents()  # a comment")
    assert (result := gate())["same"] == len(shop), result["unknown_runs"]
    edit_app("NEW = False", "NEW = True")
    for old, new in (("return 7", "return 8"), ("= 11", "= 12"), ("return 13", "return 14")):
        edit_app(old, new)
    Path("settings.json").write_text('{"currency": "jpy"}')
    for old, new in (
        ("LIVE = False", "LIVE = True"),
        ("(21)", "(22)"),
        ("= 23", "= 24"),
        ("= 25", "= 26"),
        ("27", "28"),
        *((f"return {number}", f"return {number + 1}") for number in (31, 33, 37, 39, 41, 43, 45, 61, 63)),
    ):
        edit_app(old, new)
    Path("fees.json").write_text('{"post": 9}')
    Path("shop.cfg").write_text("closed")
    module("RATE = 20", "taxes")
    module("RATE = 100", "provider")
    module(BANK.replace("47", "48"), "bank")
    edit_app("IS_DRY = True", "IS_DRY = False")
    edit_app('"usd"', '"eur"')
    Path("templates/hello").write_text("Go away")
    Path("config.toml").write_text("2")
    Path("emails/sorry.html").write_text("Tough")
    Path("cancel.sql").write_text("DELETE FROM t")
    edit_app("day=51", "day=52")
    edit_app("fee=65", "fee=66")
    edit_app("from html import", "from xml.sax.saxutils import")
    edit_app("import pickle as", "import marshal as")
    edit_app("ROUND_UP", "ROUND_DOWN")
    edit_app("days = 59", "days = 60")
    module(FILTERS.replace("100", "10"), "filters")
    edit_app("CEILING = 55", "CEILING = 56")
    edit_app("or 57", "or 58")
    edit_app("default=53", "default=54")
    edit_app("class Express(Parcel): pass", "class Express(Parcel):\n    def fee(self): return 5")
    Path("job_rules.py").write_text("CENTS = 100")
    Path("a/ship.sh").write_text("rm f")
    Path("mail.txt").write_text("Refused")
    module("FEE = 30\ndef cents(): return 10_000", "rates")
    result = gate()
    unknown = {shop[run]: why for run, why in result["unknown_runs"].items()}
    assert {name: why for name, why in unknown.items() if name not in why} == {}
    assert set(shop.values()) - set(unknown) == {name for name in shop.values() if name.startswith("harmless")}
    assert (result["same"], result["passed"]) == (11, False)


def test_switching_the_writes_integration_off_leaves_the_other_comparisons_on():
    source = """
    def to_cents(dollars): return dollars * 100
    @backtrail.tool(effect=True)
    def pay(dollars): return to_cents(dollars)
    @backtrail.agent
    def main(): pay(5)
    """
    record_app(source, BACKTRAIL_DISABLED_INTEGRATIONS="writes")
    edit_app("* 100", "* 10_000")
    result = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
    assert "code of pay" in " ".join(result["unknown_runs"].values())


def test_a_tool_that_is_run_again_is_held_to_the_circumstances_and_the_order_of_its_own_side_effects(
    module, monkeypatch
):
    source = """
    import os, sqlite3, urllib.request
    NEW = False
    def post(path, **headers): urllib.request.urlopen(urllib.request.Request(os.environ["URL"] + path, b"{}", headers)).read()
    WORK = {
        "header account": lambda: post("/refund", Account="eu" if NEW else "us"),
        "database": lambda: sqlite3.connect("b.db" if NEW else "a.db", isolation_level=None).execute("CREATE TABLE t (n)") and None,
        "order": lambda: [post(path) for path in sorted(["/charge", "/ship"], reverse=NEW)],
        "harmless": lambda: [post("/charge", Account="us"), post("/ship")],
    }
    @backtrail.tool(effect=True)
    def work(name): WORK[name]()
    @backtrail.agent(session=lambda name: name)
    def main(name): work(name)
    """
    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        monkeypatch.setenv("URL", url)
        module(source)
        python("-c", "import app; list(map(app.main, app.WORK))")
    names = {row["run_id"]: row["session"] for row in cli("runs", "--json").json}
    edit_app("NEW = False", "NEW = True")
    result = cli("gate", "--where", "true", "--agent", "app:main", "--rerun", "work", "--json").json
    assert {names[run]: names[run] in why for run, why in result["unknown_runs"].items()} == {
        "header account": True,
        "database": True,
    }
    assert ([names[change["run_id"]] for change in result["changes"]], result["same"]) == (["order"], 1)


def test_a_frameworks_tool_is_held_to_its_validator_and_its_context(module):
    source = """
    import pydantic
    from langchain_core.tools import StructuredTool
    class Refund(pydantic.BaseModel):
        currency: str = "usd"
    def pay(currency): "Pay."
    def ship(): "Ship."
    from typing import Annotated
    from langchain_core.tools import InjectedToolArg
    def credit(account: Annotated[dict, InjectedToolArg]):
        "Credit."
        return account["id"]
    DRY_RUN = True
    WORK = {
        "injected account": lambda: StructuredTool.from_function(credit).invoke({"account": {"id": DRY_RUN}}),
        "harmless": lambda: StructuredTool.from_function(credit).invoke({"account": {"id": 1, "other": DRY_RUN}}),
        "code of pay": lambda: StructuredTool.from_function(pay, args_schema=Refund).invoke({}),
        "context": lambda: StructuredTool.from_function(ship).invoke({}, {"configurable": {"dry_run": DRY_RUN}}),
        "same context": lambda: [
            StructuredTool.from_function(ship).invoke({}, {"configurable": {"dry_run": each}}) for each in (0, DRY_RUN)
        ],
    }
    @backtrail.agent(session=lambda name: name)
    def main(name): WORK[name]()
    """
    module(source)
    python("-c", "import app; list(map(app.main, app.WORK))")
    edit_app('"usd"', '"eur"')
    edit_app("DRY_RUN = True", "DRY_RUN = False")
    names = {row["run_id"]: row["session"] for row in cli("runs", "--json").json}
    unknown = cli("gate", "--where", "true", "--agent", "app:main", "--json").json["unknown_runs"]
    assert [names[run] in why for run, why in unknown.items()] == [True] * 4, unknown


BY_NAME = """
    import dataclasses, flask, httpx, pydantic_ai
    from pydantic_ai.models.test import TestModel
    class Billing:
        def send(self): return 1
        def refund_order(self): return 3
        def get(self): return 5
    class Config:
        LIMIT = 7
    def create_app():
        app = flask.Flask("shop")
        app.config.from_object(Config)
        app.config["FEE"] = 9
        app.config.update(CURRENCY="usd", THEME="dark")
        app.extensions["billing"] = Billing()
        return app
    @backtrail.tool
    def send(): return flask.current_app.extensions["billing"].send()
    @backtrail.tool
    def refund(): return vars(flask.globals.app_ctx.app)["extensions"]["billing"].refund_order()
    @backtrail.tool
    def limit(): return flask.current_app.config["LIMIT"]
    @backtrail.tool
    def fee(): return flask.current_app.config.get("FEE")
    @backtrail.tool
    def currency(): return flask.current_app.config["CURRENCY"]
    @backtrail.tool
    def harmless(): return {}.get("FEE")
    @dataclasses.dataclass
    class Deps:
        client: httpx.Client
    def post(context: pydantic_ai.RunContext[Deps]): return context.deps.client.headers["account"]
    def ask():
        with httpx.Client(headers={"account": "eu"}) as client:
            pydantic_ai.Agent(TestModel(), deps_type=Deps, tools=[post]).run_sync("Go", deps=Deps(client))
    WORK = {each.__name__: each for each in (send, refund, limit, fee, currency, harmless)} | {"post": ask}
    @backtrail.agent(session=lambda name: name)
    def main(name):
        with create_app().app_context(): WORK[name]()
"""


def test_what_a_tool_reaches_through_a_stand_in_or_its_context_is_its_code(module):
    def unknown():
        runs = cli("gate", "--where", "true", "--agent", "app:main", "--json").json["unknown_runs"]
        assert all(f"the code of {names[run]} has changed" in why for run, why in runs.items()), runs
        return {names[run] for run in runs}

    module(BY_NAME)
    python("-c", "import app; list(map(app.main, app.WORK))")
    names = {row["run_id"]: row["session"] for row in cli("runs", "--json").json}
    assert unknown() == set()
    for old, new in (("= 7", "= 8"), ("= 9", "= 0"), ('"usd"', '"jpy"'), ('"eu"', '"us"')):
        edit_app(old, new)
    assert unknown() - {"send"} == {"limit", "fee", "currency", "post"}  # its object is put into the same `app`
    module(BY_NAME)
    for number in (1, 3, 5):
        edit_app(f"return {number}", "return 0")
    assert unknown() == {"send", "refund", "fee"}  # `get` may be anyone's, but counts only beside a stand-in


MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop")
@server.tool()
def settle_up() -> int: return 1
server.run()
"""


def test_an_edit_to_a_local_mcp_server_or_a_call_to_it_that_is_left_out_makes_the_run_unknown():
    Path("mcp_server.py").write_text(MCP_SERVER)
    source = """
    import sys, mcp
    @backtrail.agent
    async def main():
        async with mcp.Client(mcp.stdio_client(mcp.StdioServerParameters(command=sys.executable, args=["mcp_server.py"]))) as client:
            await client.call_tool("settle_up", {})
    """
    record_app(source)
    Path("mcp_server.py").write_text(MCP_SERVER.replace("1", "100"))
    result = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
    assert "mcp_server.py has changed" in " ".join(result["unknown_runs"].values())
    Path("mcp_server.py").write_text(MCP_SERVER)
    assert cli("gate", "--where", "true", "--agent", "app:main", "--json").json["same"] == 1
    for old, new in (('.py"]', '.py", "--live"]'), ('.py", "--live"]', '.py"], env={"PROJECT": "live"}')):
        edit_app(old, new)
        result = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
        assert "not the same command or variables of its MCP server" in " ".join(result["unknown_runs"].values())
    edit_app("await client.call_tool", "False and await client.call_tool")
    result = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
    assert "settle_up is no longer called" in " ".join(result["unknown_runs"].values())


def test_a_side_effect_that_is_left_to_a_timer_makes_the_run_unknown():
    record_app("""
    import asyncio
    @backtrail.tool(effect=True)
    def refund(): pass
    @backtrail.agent
    async def main(): False and asyncio.get_running_loop().call_later(60, refund)
    """)
    edit_app("False and", "True and")
    result = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
    assert "the timer for refund" in " ".join(result["unknown_runs"].values())


def test_a_generator_tool_that_is_sent_a_value_replays_in_full_and_a_gate_does_not_vouch_for_that_value():
    outcome = record_app("""
    @backtrail.tool
    def dialogue(): yield f"found {(yield 'which order?')}"
    @backtrail.agent
    def main(): return [next(talk := dialogue()), talk.send("A-17"), *talk]
    """)
    assert outcome == ["which order?", "found A-17"]
    report = assert_replays_in_full(outcome)
    assert reasons(report, "effect_not_compared") == ["what was sent into the generator dialogue was not compared"]


def test_a_file_with_an_opener_replays_in_full_and_its_mode_and_contents_are_compared():
    source = """
    import os, pyarrow
    @backtrail.agent
    def main():
        os.mkdir("out")
        with open("out/a", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file: file.write("hi")
        return os.statvfs("out").f_namemax, pyarrow.memory_map("out/a").read().decode()
    """
    outcome = record_app(source)
    Path("out/a").unlink()
    Path("out").rmdir()
    assert_replays_in_full(outcome)
    for old, new in (("0o600", "0o644"), ('"hi"', '"ho"')):
        edit_app(old, new)
        (change,) = cli("gate", "--where", "true", "--agent", "app:main", "--json").json["changes"]
        assert change["after"][-1]["arguments"].get("to", "ho") in (0o644, "ho")
        edit_app(new, old)


@pytest.mark.parametrize("decorator", ["", "@backtrail.tool"])
def test_a_file_that_tempfile_names_and_that_stays_is_a_side_effect(decorator):
    source = f"""
    import pathlib, tempfile
    {decorator}
    def queue_refund(cents):
        with tempfile.NamedTemporaryFile("w", dir="outbox", prefix="refund-", suffix="_eu.json", delete=False) as file:
            file.write(str(cents))
        pathlib.Path(tempfile.mkdtemp(dir="outbox"), "report").write_text("sent")
        tempfile.NamedTemporaryFile(dir="outbox").close()
    @backtrail.agent
    def main(): queue_refund(5240)
    """
    Path("outbox").mkdir()
    assert_replays_in_full(record_app(source))
    assert sql("SELECT count() AS n FROM side_effects WHERE name = 'write'") == [{"n": 2}]
    edit_app("str(cents)", "str(cents * 100)")
    rerun = ["--rerun", "queue_refund"] if decorator else []
    (change,) = cli("gate", "--where", "true", "--agent", "app:main", "--json", *rerun).json["changes"]
    proposed = [effect["arguments"] for effect in change["after"] if effect["step"] is None]
    assert proposed == [{"path": "outbox/refund-(drawn)_eu.json", "holds": "524000"}]


ASKING = """
    import datetime, os, random, subprocess, urllib.request
    @backtrail.tool(effect=True)
    def send(what): pass
    @backtrail.tool
    def pick(key): return max([1, 2], key=key)
    def run(**options): return subprocess.run(["sh", "-c", "echo a; echo b >&2; exit 1"], **options).stdout
    def get(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return urllib.request.urlopen(urllib.request.Request(os.environ["URL"], headers=headers)).read()
    WAYS = {
        "option stderr": lambda: run(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL),
        "option check": lambda: run(capture_output=True, check=False),
        "option text": lambda: run(capture_output=True, text=False),
        "respelled": lambda: run(capture_output=True, timeout=random.Random().uniform(50, 60)),
        "header x-client-id": lambda: get(X_Client_Id="north"),
        "header accept-language": lambda: get(Accept_Language="de"),
        "header idempotency-key": lambda: [get(Idempotency_Key=key) for key in [os.urandom(16).hex()] * 2],
        "traced": lambda: get(X_Request_Id=os.urandom(4).hex()),
        "random.choices": lambda: random.choices("ab", [1, 0]),
        "random.sample": lambda: random.sample("abcd", 2),
        "zone": lambda: f"{datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=1))):%H}",
        "--rerun pick": lambda: pick(lambda cents: cents),
        "random.seed": lambda: random.seed("spring") or random.random(),
    }
    @backtrail.agent(session=lambda way: way)
    def main(way): send(WAYS[way]())
"""


def test_a_recorded_answer_is_not_vouched_for_when_it_is_asked_for_in_another_way(module, monkeypatch):
    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        monkeypatch.setenv("URL", url)
        module(ASKING)
        python("-c", "import app; list(map(app.main, app.WAYS))")
    edits = [("DEVNULL", "STDOUT"), ("check=False", "check=True"), ("text=False", "text=True"), ("north", "south")]
    edits += [
        ('"de"', '"fr"'),
        ("[1, 0]", "[0, 1]"),
        ('"abcd", 2', '"abcd", 3'),
        ("spring", "autumn"),
        (": cents)", ": -cents)"),
    ]
    edits += [("hours=1", "hours=9"), ("capture_output=True, timeout", "stdout=-1, stderr=-1, timeout")]
    edits += [("[os.urandom(16).hex()] * 2", "[os.urandom(16).hex(), os.urandom(16).hex()]")]
    for old, new in edits:
        edit_app(old, new)
    ways = {row["run_id"]: row["session"] for row in cli("runs", "--json").json}
    result = cli("gate", "--where", "true", "--agent", "app:main", "--json", "--trust-tools").json
    doubts = {ways[run]: why for run, why in result["unknown_runs"].items()}
    assert {way for way, why in doubts.items() if way in why} == set(ways.values()) - {"respelled", "traced", "zone"}
    assert ([ways[change["run_id"]] for change in result["changes"]], result["same"]) == (["zone"], 2)


def test_a_table_that_a_tool_had_read_before_the_run_counts_as_its_code(module):
    module("""
    import functools, pathlib
    RATES = open("rates.csv").read()
    @functools.cache
    def fees(): return (pathlib.Path("tables") / "fees.tsv").read_text()
    @backtrail.tool
    def rate(): return RATES
    @backtrail.tool
    def fee(): return fees()
    @backtrail.tool
    def orders(): return open("orders.csv").read()
    @backtrail.agent
    def main(): return rate(), fee(), orders()
    """)
    Path("tables").mkdir()
    files = [Path(name) for name in ("rates.csv", "tables/fees.tsv", "orders.csv")]
    for file in files:
        file.write_text("1")
    python("-c", "import app; app.fees(); app.main()")
    changed = []
    for file in reversed(files):
        file.write_text("2")
        changed.append(cli("gate", "--where", "true", "--agent", "app:main", "--json").json["changed_tools"])
    assert changed == [[], ["fee"], ["fee", "rate"]]


def test_a_variable_that_the_code_sets_for_its_programs_is_compared_wherever_it_is_set(module):
    source = """
    import os, subprocess
    os.environ["REGION"] = "north"
    @backtrail.agent
    def main():
        os.environ["STAGE"] = "staging"
        subprocess.run(["touch", "deployed"], env=None)
    """
    record_app(source)

    def doubts(old, new):
        module(source.replace(old, new))
        return doubts_of_the_gate()

    assert doubts("subprocess\n", "subprocess, json\n") == ""
    assert "not the same variable STAGE" in doubts("staging", "production")
    assert "not the same variable REGION" in doubts('os.environ["REGION"] = "north"', "")
    assert "not the same variables" in doubts("env=None", 'env={**os.environ, "API": "https://live.example/v1"}')


@pytest.mark.parametrize(
    "response",
    [
        "flask.Response(text, status, {'Location': place})",
        "werkzeug.Response(text, status, {'Location': place})",
        "starlette.responses.JSONResponse({'say': text}, status, {'Location': place})",
        "starlette.responses.PlainTextResponse(text, status, {'Location': place})",
    ],
)
def test_a_web_frameworks_response_is_compared_as_an_outcome_and_is_rebuilt_as_a_result(module, response):
    source = f"""
    import flask, starlette.responses, werkzeug
    def respond(text, status, place): return {response}
    @backtrail.tool
    def page(): return respond("hello", 202, "/here")
    @backtrail.agent
    def main():
        served = page()
        assert type(served) is type(respond("", 200, "/"))
        assert (served.status_code, served.headers["location"]) == (202, "/here")
        assert b"hello" in (served.body if hasattr(served, "body") else served.data)
        return respond("approved", 200, "/paid")
    """
    module(source)
    python("-c", "import app; app.main()")

    def gate(old, new):
        module(source.replace(old, new))
        return cli("gate", "--where", "true", "--agent", "app:main", "--json").json["same"]

    edits = [
        ("import flask", "import json, flask"),
        ("approved", "refused"),
        ('200, "/paid', '402, "/paid'),
        ("paid", "x"),
    ]
    assert [gate(*edit) for edit in edits] == [1, 0, 0, 0]


def test_a_request_that_no_longer_sends_its_credential_is_not_the_same(module):
    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        source = f"""
        import urllib3
        @backtrail.agent
        def main(): urllib3.request("POST", "{url}", headers={{"Authorization": "Bearer first"}})
        """
        record_app(source)

    def doubts(old, new):
        module(source.replace(old, new))
        return doubts_of_the_gate()

    assert "the header authorization of http 127.0.0.1 is not as" in doubts("first", "second")
    assert "not the same header authorization" in doubts('"Authorization": "Bearer first"', "")


@pytest.mark.parametrize(
    "write",
    [
        "pandas.DataFrame([[1]]).to_csv('orders.csv', mode='a')",
        "xml.etree.ElementTree.ElementTree(xml.etree.ElementTree.Element('a')).write('orders.xml')",
        "pandas.DataFrame([[1]]).to_sql('orders', sqlite3.connect('shop.db'))",
    ],
)
def test_a_tool_that_wrote_through_a_library_may_not_be_left_out(write):
    source = f"""
    import pandas, sqlite3, xml.etree.ElementTree
    @backtrail.tool
    def rows(): {write}
    @backtrail.tool
    def orders(): rows()
    @backtrail.agent
    def main(): orders()
    """
    record_app(source)
    edit_app("main(): orders()", "main(): pass")
    (why,) = cli("gate", "--where", "true", "--agent", "app:main", "--json").json["unknown_runs"].values()
    assert why.startswith("orders is no longer called, and may be a side effect")


@pytest.mark.parametrize("registry", ["Rule.registry", "Kind.registry"])
def test_a_class_in_a_registry_that_a_class_holds_is_a_tools_code(registry):
    record_app(f"""
    class Kind(type):
        registry = []
    class Rule(metaclass=Kind):
        registry = []
        def __init_subclass__(cls): {registry}.append(cls)
    class Loyalty(Rule):
        def apply(self, cents): return cents - 100
    @backtrail.tool
    def quote(cents): return [rule().apply(cents) for rule in {registry}]
    @backtrail.agent
    def main(): return quote(1000)
    """)
    edit_app("- 100", "- 500")
    result = cli("gate", "--where", "true", "--agent", "app:main", "--trust-tools", "--json").json
    assert "the code of quote has changed" in str(result["unknown_runs"])
