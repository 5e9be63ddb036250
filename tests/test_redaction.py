"""Secrets never reach the disk, and runs that held them still replay."""

import base64
import collections
import gzip
import json
import os
import random
import re
import sqlite3
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import backtrail
from backtrail.deployment import open_deployment
from backtrail.producers.log.writer import Content
from backtrail.producers.redaction import rules, secret_formats
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.values.encoding import encode_value
from backtrail.producers.values.restoration import Restorer
from backtrail.providers.reading import read_answer
from backtrail.schemas.bodies import ModelOutput, Observation
from backtrail.schemas.wire.payloads import PayloadReader
from tests.support import Chain, cli, codes, http_server, python, shell, sql, verified

FILLER = "Zq3" * 14
KEYS = [
    f"sk-proj-{FILLER}",
    f"sk_live_{FILLER}",
    "AKIA" + "Q7" * 8,
    f"ghp_{FILLER}",
    f"AIza{FILLER[:35]}",
    f"xoxb-{FILLER}",
    f"eyJ{FILLER}.eyJ{FILLER}.{FILLER}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{FILLER}\n-----END RSA PRIVATE KEY-----",
    f"npm_{FILLER[:36]}",
    f"https://hooks.slack.com/services/T01/B02/{FILLER}",
]
CONTEXTS = [
    "Authorization: Bearer {}",
    "postgres://app:{}@db/x",
    "https://h/p?a=1&access_token={}&b=2",
    "+export DB_PASSWORD={}",
    'API_KEY="{}"',
    "run --api-key={} now",
    "client_secret={}&x=1",
    '{{"user": "u", "password": "{}"}}',
    "-c model.model_kwargs.api_key={}",
    "NEXTAUTH_SECRET={}",
    "MAXMIND_LICENSE_KEY={}",
    "Server=db;Uid=app;Pwd={};",
    "llm:\n  api_key: {}\n",
    'token = "{}"',
    "{{'client_secret': '{}'}}",
    '{{"clientSecret": "{}"}}',
    '{{"SessionToken": "{}"}}',
    '{{"db_password": "{}"}}',
    "curl -H 'Authorization: Basic {}'",
]
INNOCENT = [
    "a task-force-of-twenty-or-more-letters",
    "sorted(rows, key=lambda row: row)",
    "https://h/p?page_token=abcdefghij&monkey=1",
    "ssh://git@host/repo",
    '{"password": {"type": "string"}, "max_tokens": 5}',
    "token=self.token",
    "PASSWORD=$FROM_VAULT",
    "def sign_in(user: str, password: str, token=tokens.access_token2):",
    "https://h/orders?key=ORD-1007&auth=true",
    "https://h/news/sk-hynix-posts-a-record-profit-in-2026",
    '{"forgot_password": "Forgot your password?", "nextPageToken": "CiAKGjBpNDd2Nmp2Zml2cXRw"}',
    '{"token": "0x6b175474e89094c44da98b954eedeac495271d0f", "key": "reports/2026/q3.pdf"}',
]


@pytest.mark.parametrize("text", [*KEYS, *(context.format(FILLER) for context in CONTEXTS)])
def test_known_formats_are_redacted_however_deep_in_json(text):
    redactor = Redactor(b"key", {})
    assert b"Zq3Zq3" not in redactor.redact(text.encode())
    assert b"Q7Q7" not in redactor.redact(text.encode())
    for wrapped in (json.dumps({"text": text}), json.dumps([json.dumps({"text": text})]), json.dumps(f"line\n{text}")):
        redacted = redactor.redact(wrapped.encode())
        assert json.loads(redacted)
        assert b"Zq3Zq3" not in redacted
        assert b"[REDACTED:" in redacted
        assert redactor.redact(redacted) == redacted


@pytest.mark.parametrize("text", INNOCENT)
def test_ordinary_text_is_left_alone(text):
    assert (
        Redactor(b"key", {"TOKENIZERS_PARALLELISM": "lambda row", "KEY_FILE": "/a/b/c.pem"}).redact(text.encode())
        == text.encode()
    )


@given(
    st.lists(
        st.sampled_from([*KEYS, *(c.format(FILLER) for c in CONTEXTS), *INNOCENT, " ", "\n", "a few words ", "=" * 70]),
        max_size=8,
    )
)
def test_skipping_ahead_finds_all_that_a_full_scan_does(pieces):
    text = " ".join(pieces).encode()
    with patch.object(rules, "_SHORT_BYTES", 2**30):
        scanned_in_full = Redactor(b"key", {}).scrub(text)
    with patch.object(rules, "_SHORT_BYTES", 0):
        assert Redactor(b"key", {}).scrub(text) == scanned_in_full


def _branches_of(pattern):
    """The alternatives at a pattern's top level."""
    found, depth = [b""], 0
    for piece in re.findall(rb"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern):
        depth += (piece == b"(") - (piece == b")")
        found[-1:] = [found[-1], b""] if piece == b"|" and not depth else [found[-1] + piece]
    return found


@pytest.mark.parametrize("branch", _branches_of(secret_formats._FORMATS.pattern))
@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_every_format_of_secret_holds_a_sign_for_which_text_is_scanned(branch, data):
    without_context = re.sub(rb"\(\?:\(\?<=.*?':\)\)|\(\?<?[=!](?:[^()]|\([^()]*\))*\)", b"", branch)
    drawn = data.draw(st.from_regex(re.sub(rb"(?<=[*}])\+", b"", without_context), fullmatch=True))
    text = next(each for each in (b" " + drawn, b"key" + drawn, b"key " + drawn) if re.search(branch, each))
    assert secret_formats._ANY_SIGN.search(text)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize("by_chance", ["/AKIA" + "Q7" * 8 + "/", "+AIza" + FILLER[:35], "+hf_" + FILLER, "/key=="])
def test_encoded_data_that_resembles_a_key_by_chance_is_kept_whole(encode, by_chance):
    noise = encode(random.Random(1).randbytes(600)).decode().strip()
    is_url_safe = encode is base64.urlsafe_b64encode
    if "_" in by_chance and not is_url_safe:
        by_chance = by_chance.replace("hf_", "AIza")
    picture = noise + (re.sub("[+/]", "-", by_chance) if is_url_safe else by_chance) + noise
    for payload in (picture.encode(), json.dumps({"image": picture}).encode()):
        assert Redactor(b"key", {}).redact(payload) == payload


def test_a_key_beside_encoded_data_is_still_found():
    noise = base64.b64encode(random.Random(1).randbytes(600)).decode()
    for between in (" ", "\n", '","', "&id="):
        assert b"Q7Q7" not in Redactor(b"key", {}).redact(f"{noise}{between}{KEYS[2]}".encode())


@pytest.mark.parametrize(
    "words",
    ["-c llm.options.api_key={}", "++llm.apiKey={}", "--db.password {}", "-token {}", "-u ann:{}", "-e DB_PASS={}"],
)
def test_a_secret_in_an_argument_is_hidden_and_its_name_is_kept(words):
    redactor = Redactor(b"key", {})
    cleaned = " ".join(redactor.command(["run", *words.format("plumplum").split(), "--max-tokens", "500"]))
    assert cleaned == f"run {words.format(redactor.placeholder('plumplum'))} --max-tokens 500"


@pytest.mark.parametrize(
    ("header", "form", "value", "is_hidden_where_it_recurs"),
    [
        ("x-chat-session-id", "{}", "0b0e5a52-6a4f-4c5e-9d53-1f0c1c7a2b9e", False),
        ("mcp-session-id", "{}", "0b0e5a526a4f4c5e9d531f0c1c7a2b9e", False),
        ("cookie", "zone={}", "America/New_York", False),
        ("x-session", "{}", FILLER, True),
        ("cookie", "sessionid={}", "crumb" * 4, True),
        ("x-api-key", "{}", "0b0e5a52-6a4f-4c5e-9d53-1f0c1c7a2b9e", True),
    ],
)
def test_only_a_headers_credential_is_hidden_in_bodies_too(header, form, value, is_hidden_where_it_recurs):
    redactor = Redactor(b"key", {})
    assert value not in redactor.header(header, form.format(value))
    assert (value.encode() not in redactor.redact(f"about {value}".encode())) == is_hidden_where_it_recurs


def test_fingerprints_are_keyed():
    first, again, other = (Redactor(key, {}).redact(KEYS[0].encode()) for key in (b"one", b"one", b"two"))
    assert first == again != other


@given(st.sampled_from(KEYS[:7]), st.integers(0, 40), st.integers(0, 300))
def test_scanning_only_what_is_new_misses_no_secret_that_straddles_it(secret, split, at):
    chain, text = Chain(), "some ordinary words " * 30
    for inserted in (secret[: min(split, len(secret) - 20)], secret):
        chain.emit(Observation(), [Content("request", f"{text[:at]} {inserted} {text[at:]}".encode())])
    events = chain.events
    assert secret.encode() not in PayloadReader({event.id: event for event in events}).get(events[1], "request")


PROGRAM = """
    import os, sys, httpx2
    key, token, url = os.environ.get("ACME_API_KEY", ""), sys.argv[2], os.environ["URL"]
    os.environ["LATE_SECRET"] = late = "loaded-" + "from-a-dotenv-file"

    @backtrail.tool
    def sign_in(key, late): return {"echo": key, "binary": b"\\xff" + key.encode(), "late": late}
    @backtrail.tool
    def fail(key): raise RuntimeError(f"bad key {key}")

    signed = sign_in(key, late)
    try:
        fail(signed["echo"])
    except RuntimeError as error:
        message = str(error)
    headers = {"Authorization": "Bearer " + "in-code-" * 3, "X-Api-Key": key, "Cookie": "session=" + "crumb" * 4}
    body = {"model": "m", "messages": [{"role": "user", "content": message}]}
    answer = httpx2.post(f"{url}/v1/chat/completions?key={key}", headers=headers, json=body).text
    httpx2.post(f"{url}/gzip".replace("://", "://user:" + "pass-in-url" + "@"), content=f"key is {key}")
"""


def everything_stored(home):
    """Every file as it is, and every payload as it decodes."""
    stored = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    deployment = open_deployment()
    deployment.catch_up()
    for key in deployment.reader.keys(None):
        graph = deployment.reader.verify(key).graph
        payloads = [graph.payloads.get(event, name) or b"" for event in graph.events for name in event.refs]
        stored += [
            *payloads,
            *(read_answer("", payload).text.encode() for payload in payloads),
            *(e.raw for e in graph.events),
        ]
    return b"\n".join(
        [*stored, json.dumps([sql(f"SELECT * FROM {t}") for t in ("run_rows", "event_rows", "record_rows")]).encode()]
    )


def test_planted_secrets_appear_nowhere_and_the_run_replays_with_another_key_or_none(module, home):
    secret, flag, in_diff = "planted" + os.urandom(8).hex(), "flag" + os.urandom(8).hex(), KEYS[3]

    def respond(handler, _):
        if "gzip" in handler.path:
            headers = {"Content-Encoding": "gzip", "Set-Cookie": "id=" + "biscuit" * 3}
            handler.reply(gzip.compress(f"{secret} {'in-code-' * 3}".encode()), 401, headers)
            return
        text = f"Your keys are {secret} and {KEYS[0]}."
        events = b"".join(
            b"data: %s\n\n" % json.dumps({"choices": [{"delta": {"content": text[n : n + 3]}}]}).encode()
            for n in range(0, len(text), 3)
        )
        handler.stream(events[n : n + 7] for n in range(0, len(events), 7))

    Path("config.txt").write_text("")
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "first"],
    ):
        subprocess.run(["git", *words], check=True, capture_output=True)
    Path("config.txt").write_text(f"{in_diff} {secret}")
    command = ["--", "python", module(PROGRAM.replace('"pass-in-url"', '"pass-" + "in-url"')), "--token", flag]
    with http_server(respond) as (url, seen):
        recorded = shell("record", *command, env={"ACME_API_KEY": secret, "URL": url})
    assert recorded.status == 0, recorded.err
    assert seen[0][1]["X-Api-Key"] == secret
    stored = everything_stored(home) + recorded.err.encode()
    for other in ({"ACME_API_KEY": "quite-another-key"}, {"ACME_API_KEY": ""}, {}):
        done = shell("replay", "latest", "--json", *command, env={"URL": url, **other})
        assert (done.status, done.json["status"]) == (0, "FULL_REPLAY"), done
        assert "ACME_API_KEY" in done.json["assumptions"][0]
    stored += everything_stored(home)
    planted = [
        secret,
        flag,
        in_diff,
        KEYS[0],
        "in-code-" * 3,
        "crumb" * 4,
        "biscuit" * 3,
        "pass-in-url",
        "loaded-from-a-dotenv",
    ]
    assert [text for text in planted if text.encode() in stored] == []
    assert base64.b64encode(b"\xff" + secret.encode())[:16] not in stored
    graph = verified().graph
    assert read_answer("", graph.payloads.get(graph.of(ModelOutput)[0], "response")).text.startswith(
        "Your keys are [REDACTED:ACME_API_KEY:"
    )


def test_field_rules_and_a_hook_hide_personal_data_and_replay_still_matches(module, monkeypatch, home):
    module("import re\ndef hide(text): return re.sub(r'\\w+@example.com', '<email>', text)", "privacy")
    module("""
        @backtrail.tool
        def customer(email): return {"born": 19900405, "nested": '{"born": "1990-04-05"}', "note": f"write to {email}"}
        @backtrail.agent
        def agent(): return customer("ada" + "@example.com")
    """)
    monkeypatch.setenv("BACKTRAIL_STORE_SOURCE", "false")  # the customer is written into it
    settings = {"BACKTRAIL_REDACT_FIELDS": "born", "BACKTRAIL_REDACT_HOOK": "privacy:hide"}
    python("-c", "import app; app.agent()", env=settings)
    assert not any(text in everything_stored(home) for text in (b"19900405", b"1990-04-05", b"ada@"))
    done = shell("replay", "latest", "--agent", "app:agent", "--json", env=settings)
    assert done.status == 0
    assert done.json["outcome"]["note"] == "write to <email>"


def test_if_redaction_fails_the_payload_is_withheld(module, monkeypatch, home):
    module("def hide(text): return 1 / 0 if 'private' in text else text", "failing")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("BACKTRAIL_REDACT_HOOK", "failing:hide")
    with backtrail.run():
        backtrail.observe("private" + "-words", source="s")
    assert codes(verified()) == {"MISSING_OBSERVATION"}
    assert "redaction failed" in cli("replay", "latest").out
    assert b"-".join((b"private", b"words")) not in everything_stored(home)  # in parts, as this file is stored too


def test_what_the_hook_itself_does_is_no_part_of_the_run(module):
    source = """
    import time
    def hook(text): return text.replace("Ada", "someone") if time.time() else text
    if __name__ == "__main__":
        with backtrail.run("Ada"): pass
    """
    assert python(module(source), env={"BACKTRAIL_REDACT_HOOK": "app:hook"}).err == ""
    graph = verified().graph
    assert ([event.kind for event in graph.events], graph.value(graph.task, "task")) == (
        ["TASK", "OUTCOME", "CLOSE"],
        "someone",
    )


def test_field_rules_reach_the_columns_of_a_row():
    connection, secret = sqlite3.connect(":memory:"), "hunter" + "2"
    connection.row_factory = sqlite3.Row
    row = connection.execute("SELECT ? AS password", (secret,)).fetchone()
    with backtrail.run():
        backtrail.observe(row, source="users")
    stored = b"".join(event.raw for event in verified().graph.events)
    assert secret.encode() not in stored
    assert b"[REDACTED:field:" in stored


@pytest.mark.parametrize(
    "value",
    [
        {"password": FILLER, 404: "x"},
        {"password": FILLER.encode()},
        collections.OrderedDict(password=FILLER),
        'data: {"password": "%s"}' % FILLER,  # noqa: UP031
        *(base64.b64encode(b"x" * shift + b"hush-" + FILLER.encode()).decode() for shift in range(3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_secret_is_found_however_its_value_is_encoded(value):
    before = encode_value(value).data
    after = Redactor(b"key", {"SHOP_TOKEN": "hush-" + FILLER}).redact(before)
    assert b"[REDACTED:" in after
    assert FILLER.encode() not in after
    assert before[-30:-10] not in after
    Restorer(pytest.fail).restore(json.loads(after))


def test_the_hook_sees_keys_too_and_keeps_two_of_them_apart():
    redactor = Redactor(b"key", {}, hook=lambda text: re.sub(r"\S+@\S+", "ADDRESS", text))
    cleaned = json.loads(redactor.redact(b'{"ann@example.com": 1, "bo@example.com": 2}'))
    assert [(name[:7], "@" in name, count) for name, count in cleaned.items()] == [
        ("ADDRESS", False, 1),
        ("ADDRESS", False, 2),
    ]


def test_a_password_is_hidden_in_forms_xml_tables_and_reprs_and_where_it_recurs(module, home):
    Path("users.csv").write_text('name;Password\r\nann;"in;a;table1"\r\n')
    Path("settings.json").write_text('{"password": "in1the1settings1file"}')
    source = """
    import csv, json, sys, requests
    say = backtrail.tool(lambda text: None, name="say")
    with backtrail.run():
        assert len(list(csv.reader(open("users.csv"), delimiter=";"))) == 2
        secret = lambda where: f"in1the1{where}1of1it"
        requests.post(sys.argv[1], data={"password": secret("multipart"), "name": "kept1as1it1is"}, files={"f": b"x"})
        requests.post(sys.argv[1], data=f"<a:Password>{secret('xml')}</a:Password><Key>ORD-1007</Key>")
        requests.post(sys.argv[1], auth=("ann", secret("header")))
        say(f"{secret('header')} {json.load(open('settings.json'))['password']} { {'api_key': secret('')} }")
    """
    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        python(module(source), url)
    stored = everything_stored(home)
    assert re.findall(rb"in1the1\w+1(?:of1it|file)|in1the11of1it|in;a;table1", stored) == []
    assert all(kept in stored for kept in (b"kept1as1it1is", b"<Key>ORD-1007<", b"ann;[REDACTED:"))


def test_text_that_was_clean_in_one_payload_never_hides_a_secret_beside_it_in_another():
    chance, password = random.Random(1), "Zq81kfoP02mdnq7Lx"
    words = ["Hello there. " * 30, "api_token", "password", password, f"key={password}", "sk-" + "a1B2" * 8, "Bearer"]
    warm = Redactor(b"k", {})
    for _ in range(300):
        pairs = [[chance.choice(words), chance.choice(words)] for _ in range(2)]
        data = json.dumps([words[0], dict(pairs[:1]), {"$": "dict", "v": pairs[1:]}], separators=(",", ":")).encode()
        cold = Redactor(b"k", {})
        cold._clean_pieces.cover = lambda _: False
        warm._learned.clear()
        warm._index()
        assert warm.redact(data) == cold.redact(data)


@pytest.mark.parametrize("name", [*rules.SECRET_FIELDS, "Diagnose", "größe"])
@pytest.mark.parametrize("nested", [False, True])
def test_the_quick_look_for_fields_passes_over_no_name(name, nested):
    text = json.dumps({name: "plain words"}, ensure_ascii=False)
    data = (json.dumps({"arguments": text}, ensure_ascii=False) if nested else text).encode()
    redacted = Redactor(b"key", {}, fields=["Diagnose", "größe"]).redact(data)
    assert b"plain words" not in redacted
    assert b"[REDACTED:field:" in redacted
