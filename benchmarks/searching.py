"""What search costs, among 100,000 runs."""

import random
import struct
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from backtrail.deployment import open_deployment
from backtrail.deployment.base import Deployment
from backtrail.deployment.embedded import Embedded
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.search.finder import Finder
from backtrail.queries.filters import RunFilter
from backtrail.stream_processors.word_index import HashedWords, WordHasher
from benchmarks.harness import Bench, recorded, say, wait_for, wall_s
from infra.fleet import TestFleet

RUNS = 100_000
SEARCHES = {"one customer's address": "mia.li3818@example.com", "an id that no run holds": "ORD-1007"}


def _own_words(seed: Sequence[Sequence[int]]) -> set[int]:
    """Hashes that few runs share: names, ids and amounts. A copy of a run gets others in their place."""
    counts = Counter(number for numbers in seed for number in numbers)
    return {number for number, count in counts.items() if count <= len(seed) // 10}


def _fill_embedded(deployment: Embedded) -> int:
    """Returns the bytes that the words take."""
    chance = random.Random(0)
    with deployment._index() as index, index:
        seed = index.execute("SELECT run_id, key_id, hashes FROM words").fetchall()
        numbers = [HashedWords(key_id, hashes).numbers() for _, key_id, hashes in seed]
        own = _own_words(numbers)
        for copy in range(len(seed), RUNS):
            (run_id, key_id, _), words = seed[copy % len(seed)], numbers[copy % len(seed)]
            hashes = struct.pack(
                f"<{len(words)}I", *(chance.getrandbits(32) if word in own else word for word in words)
            )
            index.execute("INSERT INTO words VALUES (?, 'default', ?, ?)", (f"copy{copy}", key_id, hashes))
            index.execute(
                "INSERT INTO streams SELECT ?, tenant, is_run, state, started_us - ?, ended_us, 0, "
                "CAST(json_set(CAST(row AS TEXT), '$.run_id', ?) AS BLOB) FROM streams WHERE run_id = ?",
                (f"copy{copy}", copy * 10**6, f"copy{copy}", run_id),
            )
        return int(index.execute("SELECT sum(pgsize) FROM dbstat WHERE name LIKE '%words%'").fetchone()[0])


def _fill_fleet(deployment: Deployment) -> int:
    with deployment.warehouse() as warehouse:
        seed = [row["words"] for row in warehouse.query("SELECT words FROM word_rows FINAL")]
        copies, renamed = RUNS // len(seed) - 1, "lower(hex(MD5(concat(run_id, toString(number))))) AS run_id"
        changes = {
            "run_rows": "started_us - toInt64((number + 1) * 1e9) AS started_us",
            "word_rows": f"arrayMap(w -> if(w IN {sorted(_own_words(seed))}, toUInt32(cityHash64(w, number)), w), words) AS words",
        }
        for table, change in changes.items():
            warehouse.command(
                f"INSERT INTO {table} SELECT s.* REPLACE ({renamed}, {change}) FROM numbers({copies}) AS n, "
                f"(SELECT * FROM {table} FINAL WHERE position(run_id, ':') = 0) AS s"
            )
        sql = "SELECT sum(bytes_on_disk) AS n FROM system.parts WHERE active AND table = 'word_rows' AND database = {d:String}"
        return int(warehouse.query(sql, d=deployment.settings.clickhouse_database)[0]["n"])


def _search(name: str, deployment: Deployment, index_bytes: int) -> None:
    say(f"{name}: index bytes a run", f"{index_bytes / RUNS:,.0f}")
    for title, term in SEARCHES.items():
        work = partial(Finder(deployment, "default").search, [term], RunFilter(), 50)
        say(f"{name}: {title}, {len(work().hits)} found", f"{wall_s(work) * 1000:,.0f} ms")


def search(bench: Bench) -> None:
    """The recorded runs, and copies of their rows under other ids, each with rare words of its own."""
    deployment = recorded(bench)
    assert isinstance(deployment, Embedded)
    graphs = [Lineage(key, deployment.store.load(key).events) for key in deployment.reader.keys()]
    hasher, started = WordHasher(b"secret"), time.process_time()
    for graph in graphs:
        hasher.index(graph)
    say("CPU to index a run", f"{(time.process_time() - started) / len(graphs) * 1000:.2f} ms")
    _search("embedded", deployment, _fill_embedded(deployment))
    with TestFleet(bench.stack(), bench.folder / "fleet", FINGERPRINT_KEY="shared by the fleet") as fleet:
        runs = bench.subject("record_all", 1, **fleet.environment)
        worker = fleet.worker("confluent")
        wait_for(lambda: fleet.count("runs WHERE state = 'sealed'") == runs)
        worker.terminate()
        on_fleet = open_deployment(fleet.settings)
        _search("fleet", on_fleet, _fill_fleet(on_fleet))
