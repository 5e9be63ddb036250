"""Makes a run's session, labels and subjects fit an event. Going past a limit costs the label, never the run."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, Final

from backtrail.common.interruptions import pass_on_interruption
from backtrail.evidence.description import MAX_LABEL_NAME_CHARS, MAX_LABELS, fitting_labels
from backtrail.producers.redaction.fingerprints import folded_fingerprint, subject_fingerprint
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.rules import SECRET_FIELDS
from backtrail.schemas.bodies import Label

MAX_CHANGES: Final = 1000  # of one run's labels

log = logging.getLogger("backtrail")


class Labeller:
    """Remembers what one run has said of itself, so that only what is new is written."""

    def __init__(self, tenant: str, redactor: Redactor) -> None:
        self._tenant, self._redactor = tenant, redactor
        self._session = ""
        self._labels: dict[str, str] = {}
        self._subjects: set[str] = set()
        self._changes = 0
        self._has_warned = False

    def news(self, *, session: Any = None, labels: Any = None, subjects: Iterable[Any] = ()) -> Label | None:
        """None if the run has said all of this before."""
        if session is None and labels is None and type(subjects) is tuple and not subjects:
            return None
        named = [subjects] if isinstance(subjects, str | int) else list(subjects)
        people = {subject_fingerprint(self._redactor, self._tenant, subject): subject for subject in named}
        people = {fingerprint: subject for fingerprint, subject in people.items() if fingerprint not in self._subjects}
        try:
            new_session = "" if self._session or session is None else self._text(session)
            new_labels = self._new_labels(labels or {})
        except Exception as error:
            pass_on_interruption(error)
            self._warn(f"the session must be text, and the labels a mapping ({type(error).__name__})")
            new_session, new_labels = "", {}
        if not (people or new_session or new_labels):
            return None
        self._session, self._changes = self._session or new_session, self._changes + 1
        self._labels |= new_labels
        self._subjects |= people.keys()
        folded = [folded_fingerprint(self._redactor, self._tenant, subject) for subject in people.values()]
        return Label(subjects=list(people), folded_subjects=folded, session=new_session, labels=new_labels)

    def _text(self, value: object) -> str:
        return self._redactor.label(str(value).strip())

    def _new_labels(self, labels: Mapping[Any, Any]) -> dict[str, str]:
        given = {self._text(name): self._text(value) for name, value in labels.items() if value is not None}
        given |= {name: self._redactor.placeholder(given[name], "field") for name in given if name in SECRET_FIELDS}
        changed = [(name, value) for name, value in given.items() if self._labels.get(name) != value]
        fitting = fitting_labels(self._labels, changed) if self._changes < MAX_CHANGES else {}
        if len(fitting) < len(changed):
            self._warn(
                f"a run may have {MAX_LABELS}, with names of 1 to {MAX_LABEL_NAME_CHARS} characters, "
                f"and change them {MAX_CHANGES} times"
            )
        return fitting

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("some labels are left out: %s", reason)
