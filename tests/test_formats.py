"""The decoders that we wrote, and the public vectors."""

import base64
import collections
import contextlib
import dataclasses
import datetime
import enum
import io
import json
import struct
import sys
import types
import typing
import zoneinfo
from typing import NamedTuple

import fastavro
import orjson
import pydantic
import pytest
import zstandard
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from hypothesis import given
from hypothesis import strategies as st

from backtrail.errors import FormatError
from backtrail.forensics.reports.event_models import EventModel
from backtrail.producers.log.spool import HEADER, Spool, SpoolReader, scan_frames
from backtrail.producers.log.writer import Content
from backtrail.producers.values.encoding import Unrestored, encode_value
from backtrail.producers.values.restoration import Restorer
from backtrail.schemas.bodies import BODIES, Body, Observation
from backtrail.schemas.events import Head, StoredPayload
from backtrail.schemas.findings import Code
from backtrail.schemas.manifests import canonical
from backtrail.schemas.values import plain
from backtrail.schemas.wire import bundle, codec, dsse, merkle
from backtrail.schemas.wire.avro import current_schema
from backtrail.schemas.wire.decoding import UNUSUAL, decode_usual
from backtrail.schemas.wire.difference import MAX_DEPTH, copy
from backtrail.schemas.wire.payloads import Absent, PayloadReader
from tests.support import KEY, Chain, reencoded


def round_trip(value):
    encoded = encode_value(value)
    assert not encoded.lossy
    return Restorer(pytest.fail).restore(orjson.loads(encoded.data))


TEXT = st.text(st.characters(codec=None, exclude_categories=()))
ATOMS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), TEXT, st.binary(), st.decimals(allow_nan=False), st.uuids(),
    st.datetimes(), st.dates(), st.times(), st.timedeltas(), st.fractions(), st.just("$"),
)  # fmt: skip
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner), max_leaves=12
)
TAGS = [
    "exception",
    "model",
    "dataclass",
    "enum",
    "subclass",
    "namedtuple",
    "bytes",
    "set",
    "int",
    "str",
    "range",
    "opaque",
]
TREES = st.recursive(
    st.none() | st.integers(-5, 5) | st.sampled_from([*TAGS, "os:system", "builtins:dict", "builtins:OSError"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["$", "v", "type", "bases", "message", "text"]), inner)
    ),
)


@given(VALUES)
def test_values_come_back_as_they_were(value):
    assert repr(round_trip(value)) == repr(value)


@given(TREES)
def test_any_tree_is_refused_or_restores_to_a_value_that_can_be_recorded_again(tree):
    json.dumps(plain(tree))
    try:
        value = Restorer(pytest.fail).restore(tree)
    except FormatError:
        assert '"$"' in json.dumps(tree)  # plain JSON is never refused
    else:
        assert not callable(value) or isinstance(value, Unrestored)
        assert '"$"' in json.dumps(tree) or value == tree


@pytest.mark.parametrize(
    "tree",
    [{"$": "nonsense"}, {"$": "int", "v": "twelve"}, {"$": "set", "v": 3}, {"$": "fraction", "v": "1e999999999"}],
)
def test_a_malformed_tree_is_refused(tree):
    with pytest.raises(FormatError):
        Restorer(pytest.fail).restore(tree)


def test_values_keep_what_equality_does_not_show():
    oslo = zoneinfo.ZoneInfo("Europe/Oslo")
    values = [
        datetime.datetime(2026, 10, 25, 2, 30, fold=1),
        datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=oslo),
        datetime.time(2, 30, fold=1),
        collections.deque([1, 2], maxlen=2),
        collections.defaultdict(collections.Counter, a=collections.Counter("a")),
    ]
    assert [repr(round_trip(value)) for value in values] == list(map(repr, values))


def test_a_factory_that_cannot_be_recorded_makes_the_value_lossy():
    encoded = encode_value(collections.defaultdict(lambda: 7, a=1))
    assert encoded.lossy
    restored = Restorer(lambda name: pytest.fail(f"used {name}")).restore(orjson.loads(encoded.data))
    assert restored["a"] == 1
    with pytest.raises(pytest.fail.Exception, match="used builtins:function"):
        restored["b"]


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: set


@dataclasses.dataclass(frozen=True, slots=True)
class Order:
    at: Point
    colour: Colour


class Ticket(pydantic.BaseModel, extra="allow"):
    order: Order
    note: str = ""
    _seen: int = 0


class Declined(Exception):
    def __init__(self, *, reason):
        super().__init__(f"declined: {reason}")
        self.reason = reason


def test_typed_values_come_back_with_their_types():
    ticket = Ticket(order=Order(Point(1, {2}), Colour.RED), more=collections.Counter("aab"))
    ticket._seen = 4
    zoned = datetime.datetime(2026, 3, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo"))
    assert round_trip([ticket, 10**5000]) == [ticket, 10**5000]
    assert round_trip(zoned).tzinfo.key == "Europe/Oslo"
    for error in (
        Declined(reason="funds"),
        FileNotFoundError(2, "gone", "a.txt"),
        KeyError("k"),
        json.JSONDecodeError("bad", "{", 1),
    ):
        restored = round_trip(error)
        assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))


def test_a_recording_cannot_make_anything_be_imported_or_called():
    restorer = Restorer(pytest.fail)
    for tag in ("dataclass", "model", "enum", "subclass"):
        for name in ("antigravity:fly", "os:system", "subprocess:Popen"):
            assert not callable(restorer.restore({"$": tag, "type": name, "v": {}}))
    error = restorer.restore(
        {"$": "exception", "type": "antigravity:Oops", "bases": ["builtins:KeyError"], "message": "m", "v": {}}
    )
    assert isinstance(error, KeyError)
    assert (type(error).__name__, str(error)) == ("Oops", "m")
    assert "antigravity" not in sys.modules


def reader_of(chain):
    events = chain.events
    return PayloadReader({event.id: event for event in events}), events


@given(st.lists(st.tuples(st.integers(0, 600), st.integers(0, 50), st.binary(max_size=60)), max_size=12))
def test_differences_rebuild_every_version(edits):
    chain, versions = Chain(), [b"a conversation " * 40]
    for at, removed, added in edits:
        versions.append(versions[-1][:at] + added + versions[-1][at + removed :])
    for version in versions:
        chain.emit(Observation(), [Content("request", version)])
    reader, events = reader_of(chain)
    assert [reader.read(event, "request") for event in reversed(events)] == versions[::-1]


@given(st.lists(st.integers(0, 30_000), min_size=2, max_size=6), st.data())
def test_a_long_start_that_is_hashed_once_is_read_whole_and_hides_no_forgery(cuts, data):
    chain, versions = Chain(), [b"a conversation " * 3000]
    for number, cut in enumerate(cuts):
        versions.append(versions[-1][: max(len(versions[-1]) - cut, 20_000)] + b"%d turn " % number * 2000)
    for version in versions:
        chain.emit(Observation(), [Content("request", version)])
    reader, events = reader_of(chain)
    assert [reader.read(event, "request") for event in events] == versions
    # Another payload stands under the first one's id. It holds by its own digest, and differs in one early byte.
    at, other = data.draw(st.integers(0, 19_999)), Chain()
    other.emit(Observation(), [Content("request", versions[0][:at] + b"X" + versions[0][at + 1 :])])
    swapped = PayloadReader({event.id: event for event in events} | {events[0].id: other.events[0]})
    assert swapped.read(events[1], "request") == Absent("mismatch")
    assert isinstance(swapped.read(events[-1], "request"), Absent)


ORIGINAL = bytes(range(256)) + bytes(range(44))


def read_forged(part, size=None):
    chain = Chain()
    for text in (ORIGINAL, ORIGINAL[:200] + b"y"):
        chain.emit(Observation(), [Content("request", text)])
    first, second = chain.events
    ref = {**second.refs["request"], "size": 201 if size is None else size}
    forged = codec.decode(reencoded(second, [{**second.payloads["request"], "parts": [part]}], refs=[ref]))
    return PayloadReader({first.id: first, forged.id: forged}).read(forged, "request")


@given(st.integers(0, 100), st.sampled_from([b"y", b"z"]))
def test_a_forged_difference_of_the_right_size_fails_its_digest(offset, then):
    is_honest = (offset, then) == (0, b"y")
    assert read_forged(copy(0, "request", offset, 200, then)) == (
        ORIGINAL[:200] + b"y" if is_honest else Absent("mismatch")
    )


@given(st.integers(-2, 3), st.integers(-9, 2**40), st.integers(-9, 2**40), st.none() | st.integers(-1, 2**50))
def test_a_difference_with_wild_numbers_is_absent(base, offset, length, size):
    if (base, offset, length) != (0, 0, 200):
        assert isinstance(read_forged(copy(base, "request", offset, length, b"y"), size), Absent)


@pytest.mark.parametrize(("lost", "most"), [(0, (MAX_DEPTH // 2 + 1) ** 2), (5, MAX_DEPTH // 2)])
def test_a_full_copy_bounds_what_one_lost_event_costs(lost, most):
    chain = Chain()
    for turns in range(1500):
        chain.emit(Observation(), [Content("request", b"policy " * 200 + b"turn " * turns)])
    assert sum(map(len, chain.raw)) < 1500 * 400
    del chain.raw[lost]
    reader, events = reader_of(chain)
    assert 0 < sum(reader.get(event, "request") is None for event in events) <= most


@given(st.lists(st.binary(max_size=80), min_size=1, max_size=6), st.data())
def test_one_damaged_byte_in_a_spool_costs_at_most_its_own_frame(tmp_path_factory, values, data):
    folder = tmp_path_factory.mktemp("home") / "spool"
    writer = Spool(folder, 2**20)
    for value in values:
        writer.append(b"key", value)
    (path,) = folder.glob("*.spool")
    owner, content = writer.owner, bytearray(path.read_bytes())
    writer.release()
    cut = data.draw(st.integers(len(HEADER), len(content)))
    whole = scan_frames(bytes(content[len(HEADER) : cut]))
    assert not whole.damaged
    assert [frame.value for frame in whole.frames] == values[: len(whole.frames)]
    content[data.draw(st.integers(len(HEADER), len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    read = [frame.value for frames in SpoolReader(folder, owner).batches(True) for frame in frames]
    assert any(read == values[:lost] + values[lost + 1 :] for lost in range(len(values)))


@given(st.lists(st.binary(max_size=30), max_size=4), st.binary(max_size=40))
def test_a_bundle_unpacks_to_what_was_packed_or_is_refused(events, noise):
    packed = bundle.Bundle(KEY, events, [], [], [])
    assert bundle.unpack(bundle.pack(packed)) == packed
    for foreign in (noise, bundle.MAGIC + b"\x01" + zstandard.compress(noise), bundle.pack(packed) + b"\0" + noise):
        with pytest.raises(FormatError):
            bundle.unpack(foreign)


@given(st.data())
def test_a_damaged_event_is_refused_or_has_another_hash(data):
    chain = Chain()
    chain.emit(Observation("name"), [Content("result", b"value")])
    (event,), raw = chain.events, bytearray(chain.raw[0])
    raw[data.draw(st.integers(0, event.head_size - 1))] ^= data.draw(st.integers(1, 255))
    try:
        assert codec.decode(bytes(raw)).hash != event.hash
    except FormatError as error:
        assert str(error).startswith(("undecodable", "unknown schema", "invalid"))


def test_every_body_survives_the_codec_and_its_pydantic_model():
    chain = Chain()
    for body in BODIES:
        chain.emit(body())
    assert [type(event.body) for event in chain.events] == list(BODIES)
    assert [EventModel.of(event).kind for event in chain.events] == [body.KIND for body in BODIES]
    with pytest.raises(pydantic.ValidationError):
        EventModel(**{**dict(EventModel.of(chain.events[0])), "body": {"tier": "high"}})


SCHEMA = fastavro.parse_schema(json.loads(codec.schema_text()))
LABELS = st.text(max_size=80)
LONGS = st.integers(-(2**63), 2**63 - 1)


@given(st.sampled_from(BODIES), st.data())
def test_we_write_exactly_the_bytes_that_fastavro_would(body, data):
    def of(hint):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if typing.is_typeddict(hint):
            return st.fixed_dictionaries({name: of(inner) for name, inner in hint.__annotations__.items()})
        if hint is Body:
            return st.builds(body, **{field.name: of(field.type) for field in dataclasses.fields(body)})
        if origin is None:
            return {str: LABELS, int: LONGS, float: st.floats(), bool: st.booleans(), bytes: st.binary()}[hint]
        if origin is types.UnionType:
            return st.none() | of(arguments[0])
        return (
            st.dictionaries(LABELS, of(arguments[1]), max_size=2)
            if arguments[1:]
            else st.lists(of(arguments[0]), max_size=2)
        )

    head, payloads, out = data.draw(of(Head)), data.draw(of(list[StoredPayload])), io.BytesIO()
    record = {**head, "body": (f"backtrail.{body.__name__}", vars(head["body"])), "payloads": payloads}
    fastavro.schemaless_writer(out, SCHEMA, record)
    assert codec.encode(head, payloads)[0][10:] == out.getvalue()

    raw = codec.encode(head | {"tenant": "t", "run_id": "r", "writer": "w", "seq": 300}, payloads)[0]
    assert repr(decode_usual(raw)) == repr(codec.decode_any(raw))  # by repr, so that NaN is itself
    late = codec.encode(head | {"tenant": "t", "run_id": "r", "writer": "w", "seq": 10**6}, payloads)[0]
    lean, whole = decode_usual(late), codec.decode_any(late)
    assert (dict(lean.refs), dict(lean.payloads)) == (whole.refs, whole.payloads)
    at, byte = data.draw(st.integers(10, len(raw) - 1)), data.draw(st.binary(max_size=2))
    with contextlib.suppress(*UNUSUAL):
        damaged = decode_usual(raw[:at] + byte + raw[at + 1 :])
        damaged = damaged._replace(refs=dict(damaged.refs), payloads=dict(damaged.payloads))
        assert repr(damaged) == repr(codec.decode_any(damaged.raw))


def test_the_newest_schema_file_matches_the_bodies():
    assert json.loads(codec.schema_text()) == json.loads(json.dumps(current_schema()))


def test_no_two_codes_are_aliases():
    assert len(Code) == len(Code.__members__)


def test_rfc_8785_vectors(data):
    folder = data / "vectors/rfc8785"
    cases = list((folder / "input").iterdir())
    assert cases
    assert all(canonical(json.loads(c.read_bytes())) == (folder / "output" / c.name).read_bytes() for c in cases)
    for line in (folder / "es6-numbers-10k.txt").read_text().split():
        bits, text = line.split(",")
        assert canonical(struct.unpack(">d", int(bits, 16).to_bytes(8))[0]).decode() == text


def test_rfc_6962_vectors_with_those_that_must_be_rejected(data):
    def cases(name):
        return json.loads((data / f"vectors/rfc6962/{name}.json").read_text())

    def decoded(case, *names):
        return [
            [base64.b64decode(node) for node in case["proof"] or ()],
            *(base64.b64decode(case[name] or "") for name in names),
        ]

    leaves = [bytes.fromhex(leaf) for leaf in cases("tree")["leaves_hex"]]
    assert [merkle.root(leaves[:size]).hex() for size in range(len(leaves) + 1)] == cases("tree")["root_hex_by_size"]
    for case in cases("inclusion"):
        proof, leaf, root = decoded(case, "leafHash", "root")
        assert merkle.is_included(leaf, case["leafIdx"], case["treeSize"], proof, root) != case["wantErr"], case["file"]
    for case in cases("consistency"):
        assert (
            merkle.is_consistent(case["size1"], case["size2"], *decoded(case, "root1", "root2")) != case["wantErr"]
        ), case["file"]


@given(st.integers(1, 40), st.data())
def test_our_merkle_proofs_verify(size, data):
    leaves, at = [bytes([n]) for n in range(size)], data.draw(st.integers(0, size - 1))
    root = merkle.root(leaves)
    assert merkle.is_included(merkle.leaf_hash(leaves[at]), at, size, merkle.inclusion_proof(leaves, at), root)
    assert merkle.is_consistent(
        at + 1, size, merkle.consistency_proof(leaves, at + 1), merkle.root(leaves[: at + 1]), root
    )


def test_dsse_vectors(data):
    from cryptography import x509

    case = json.loads((data / "vectors/dsse/spec-hello-world.json").read_text())
    envelope = dsse.parse_envelope(json.dumps(case["envelope"]).encode())
    assert dsse.pae(envelope.payload_type, envelope.payload).decode() == case["pae"]
    key = ec.EllipticCurvePublicNumbers(*(int(case["key_decimal"][n]) for n in "XY"), ec.SECP256R1()).public_key()
    raw, scheme = envelope.signatures[0][1], ec.ECDSA(hashes.SHA256())
    signature = utils.encode_dss_signature(int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
    key.verify(signature, dsse.pae(*envelope[:2]), scheme)
    with pytest.raises(InvalidSignature):
        key.verify(signature, dsse.pae("another/type", envelope.payload), scheme)
    sigstore = json.loads((data / "vectors/dsse/sigstore-intoto-bundle.json").read_text())
    envelope = dsse.parse_envelope(json.dumps(sigstore["dsseEnvelope"]).encode())
    certificate = x509.load_der_x509_certificate(
        base64.b64decode(sigstore["verificationMaterial"]["certificate"]["rawBytes"])
    )
    certificate.public_key().verify(envelope.signatures[0][1], dsse.pae(*envelope[:2]), scheme)
    assert len(dsse.read_statement(envelope, json.loads(envelope.payload)["predicateType"])[1]) == 64


def test_each_schemas_header_is_its_fingerprint():
    assert {name: codec.header_of(codec.schema_text(name)) for name in codec.SCHEMA_FILES} == codec.HEADERS
