"""The least that a processor could do, on each engine.

Each appends the events that it has handled to a file's length.
"""

import asyncio
import sys
from collections import defaultdict
from hashlib import sha256
from typing import Any, BinaryIO

import zstandard

from backtrail.common.kafka import make_consumer, topics_of
from backtrail.schemas.wire.codec import decode
from backtrail.settings import load_settings
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.store.run_store import folder_of
from backtrail.sinks.store.s3 import S3Blobs


def confluent(progress: BinaryIO) -> None:
    """Consumes, decodes, hashes, inserts a narrow row, and stores one object a run."""
    settings = load_settings()
    consumer, blobs, warehouse = (
        make_consumer(settings, f"{settings.topic_prefix}.floor"),
        S3Blobs(settings),
        Warehouse(settings),
    )
    consumer.subscribe(topics_of(settings).all_events)
    runs: dict[Any, list[bytes]] = defaultdict(list)
    rows: list[dict[str, Any]] = []
    while True:
        messages = consumer.consume(500, 0.1)
        for event in (decode(message.value() or b"") for message in messages):
            runs[event.key].append(event.raw)
            rows.append(
                {
                    **event.key._asdict(),
                    "writer": event.writer,
                    "seq": event.seq,
                    "hash": event.hash.hex(),
                    "kind": event.kind,
                }
            )
            if event.kind == "CLOSE":
                data = zstandard.compress(b"".join(runs.pop(event.key)))
                blobs.put(f"{folder_of(event.key)}{sha256(data).hexdigest()}", data)
        if len(rows) >= 4000 or not messages:
            warehouse.insert("event_rows", rows)
            progress.write(b"." * len(rows))
            rows = []


def faust(progress: BinaryIO) -> None:
    """An agent that does nothing with what it is given."""
    from backtrail.stream_processors.engines.faust import make_app

    async def serve() -> None:
        settings = load_settings()
        app = make_app(settings, f"{settings.topic_prefix}.floor")

        async def nothing(stream: Any) -> None:
            async for events in stream.noack_take(500, within=0.1):
                for event in events:
                    await stream.ack(event)
                progress.write(b"." * len(events))

        app.agent(app.topic(*topics_of(settings).all_events))(nothing)
        app.finalize()
        await app.start()
        await asyncio.Event().wait()

    asyncio.run(serve())


if __name__ == "__main__":
    with open(sys.argv[2], "ab", buffering=0) as file:
        {"confluent": confluent, "faust": faust}[sys.argv[1]](file)
