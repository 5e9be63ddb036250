"""Coverage-guided fuzzing of the decoders that we wrote: `pip install atheris; python -m tests.fuzz -max_total_time=120`."""

import contextlib
import gzip
import sys
import tempfile
from pathlib import Path

import atheris
import orjson
import zstandard

from backtrail.stream_processors.pricing import Pricer
from backtrail.stream_processors.rows import Extras
from backtrail.stream_processors.word_index import WordHasher

with atheris.instrument_imports(include=["backtrail"]):
    from backtrail.errors import FormatError
    from backtrail.evidence.gathering import gather
    from backtrail.evidence.verification import verify
    from backtrail.forensics.reports.checklist import checklist
    from backtrail.forensics.reports.event_models import describe_run
    from backtrail.forensics.reports.explain import headline, preview
    from backtrail.producers.log.spool import scan_frames
    from backtrail.producers.values.restoration import Restorer
    from backtrail.schemas.values import plain
    from backtrail.schemas.wire import bundle
    from backtrail.stream_processors.judgement import project
EXTRAS = Extras(Pricer([]), WordHasher(b"key").index)


def refuse(name):
    raise LookupError(name)


def a_value(data):
    with contextlib.suppress(orjson.JSONDecodeError):
        plain(orjson.loads(data))
        Restorer(refuse).restore(orjson.loads(data))


def a_bundle(data):
    """Past the compression, to the events, differences and everything that reads them."""
    unpacked = bundle.unpack(bundle.MAGIC + b"\x01" + zstandard.compress(data))
    run = verify(gather(unpacked.key, [unpacked]), {})
    orjson.dumps(project(run.assessment, run.evidence, run.state, run.findings, EXTRAS).run)
    describe_run(run), checklist(run), [(headline(event), preview(run.graph, event)) for event in run.graph.events]


def target(data):
    with contextlib.suppress(FormatError):
        (scan_frames, bundle.unpack, a_value, a_bundle)[data[0] % 4 if data else 0](data[1:])


def seeds():
    golden = Path(__file__).parent / "golden/v1"
    exported = bundle.unpack((golden / "run.btb").read_bytes())
    small = bundle.pack(
        bundle.Bundle(exported.key, [raw for raw in exported.events if len(raw) < 9000], exported.manifests)
    )
    value = b'[{"$":"dataclass","type":"a:B","v":{"x":{"$":"dict","v":[[1,{"$":"bytes","v":"AA=="}]]}}},{"$":"int","v":"0x1"}]'
    return [
        gzip.decompress((golden / "run.spool.gz").read_bytes())[8:3000],
        small,
        value,
        zstandard.decompress(small[9:]),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(bytes([number]) + seed)
        atheris.Setup([*sys.argv, corpus], target)
        atheris.Fuzz()
