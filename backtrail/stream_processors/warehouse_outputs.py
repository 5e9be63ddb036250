"""Writes judged runs to ClickHouse. It needs no Kafka client, so the embedded deployment loads none."""

from collections.abc import Sequence

from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.stream_processors.processor import DeadLetter
from backtrail.stream_processors.rows import Judged


def write_rows(warehouse: Warehouse, judged: Sequence[Judged]) -> None:
    """Words go first, so that a run never counts as indexed before it can be found."""
    words = [
        {**item.key._asdict(), "version": item.run["version"], "words": item.words.numbers()}
        for item in judged
        if item.words
    ]
    warehouse.insert("word_rows", words)
    warehouse.write([item.run for item in judged], [row for item in judged for row in item.events])


class RowsOnly:
    """A rebuild's outputs: it writes ClickHouse, and alerts nobody again."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse

    def dead_letters(self, letters: Sequence[DeadLetter]) -> None:
        """Unusable records were set aside when a worker first read them."""

    def manifests(self, judged: Sequence[Judged]) -> None:
        """Manifests were published when a worker made them."""

    def rows(self, judged: Sequence[Judged]) -> None:
        write_rows(self._warehouse, judged)

    def violations(self, judged: Sequence[Judged]) -> None:
        """Violations raised their alerts when a worker found them."""
