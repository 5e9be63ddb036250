"""What a recorder says of its runs when they cannot speak for themselves: that they are alive, or were lost."""

import logging
import os
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Final
from weakref import WeakKeyDictionary

from backtrail.common.files import make_home
from backtrail.producers.log.writer import Sink, Writer, WriterUnavailable
from backtrail.producers.recording.live_run import Recording
from backtrail.schemas.bodies import Alive, Gap
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Settings

_MAX_LOST_RUNS: Final = 10_000

log = logging.getLogger("backtrail")


def writable_settings(settings: Settings) -> Settings:
    """In a fleet the spool is only a buffer. So where `home` cannot be written, as on Lambda, it goes in a temporary folder."""
    with suppress(OSError):
        make_home(settings.home)
        if os.access(settings.home, os.W_OK):
            return settings
    if not settings.kafka:
        return settings
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"backtrail-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            folder = Path(tempfile.mkdtemp(prefix="backtrail-"))
        room_mb = max(shutil.disk_usage(folder).free // 2 // 1024**2, 1)  # the program needs that folder too
        log.warning("%s cannot be written, so events wait in %s until Kafka has them", settings.home, folder)
        return settings.model_copy(update={"home": folder, "max_spool_mb": min(settings.max_spool_mb, room_mb)})
    return settings


class Heartbeats:
    def __init__(self, idle_s: float) -> None:
        self.has_lost_events = False  # since the last flush
        self._beat_s, self._beaten_at = idle_s / 3, time.monotonic()
        self._open: WeakKeyDictionary[Recording, int] = WeakKeyDictionary()  # with its writer's place at the last beat
        self.unwritten: Counter[bytes] = Counter()  # by the key of a run that has not yet said so itself

    def watch(self, recording: Recording) -> None:
        self._open[recording] = -1

    def _recordings(self) -> list[Recording]:
        return [recording for reference in self._open.keyrefs() if (recording := reference()) and not recording.closed]

    def beat(self) -> None:
        """A run that is only waiting, as a chat does for its user, must not be taken for abandoned."""
        if time.monotonic() - self._beaten_at >= self._beat_s:
            self._beaten_at = time.monotonic()
            for recording in self._recordings():
                if self._open.get(recording) == recording.writer.seq:
                    with suppress(WriterUnavailable):
                        recording.writer.emit(Alive())
                self._open[recording] = recording.writer.seq

    def lost(self, key: bytes) -> None:
        self.has_lost_events = True
        if b":" not in key and (key in self.unwritten or len(self.unwritten) < _MAX_LOST_RUNS):
            self.unwritten[key] += 1

    def report_losses(self, sink: Sink) -> None:
        """For each run that ended while nothing could be written. One that is still open reports its own."""
        still_open = {str(recording.key).encode() for recording in self._recordings()}
        for key in [key for key in list(self.unwritten) if key not in still_open]:
            writer = Writer(StreamKey.parse(key.decode()), sink, None)
            if count := self.unwritten.pop(key, 0):
                if not writer.emit(Gap("events", "lost", count)):
                    self.unwritten[key] += count
                    return
                writer.close()
