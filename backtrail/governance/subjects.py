"""The one rule for which runs belong to a subject. Listing and erasure both go by it, so they cannot disagree."""

from collections.abc import Iterable

from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.producers.redaction.fingerprints import folded_fingerprint, has_fingerprint_key, subject_fingerprint


def fingerprints_of_subject(deployment: Deployment, tenants: Iterable[str], subject: str) -> list[str]:
    """A run belongs to the subject if it carries any of these. Letter case and outer spaces do not matter.

    Runs from Backtrail 1.0 carry only the fingerprint of the exact spelling, so the likely spellings are included.
    """
    if deployment.settings.kafka and not has_fingerprint_key(deployment.settings):
        raise InputError("subjects are found by keyed fingerprint; set `fingerprint_key` as the agents have it")
    redactor, spellings = deployment.journal.redactor, {subject, subject.strip(), subject.strip().lower()}
    fingerprints = set()
    for tenant in tenants:
        fingerprints.add(folded_fingerprint(redactor, tenant, subject))
        fingerprints.update(subject_fingerprint(redactor, tenant, spelling) for spelling in spellings)
    return sorted(fingerprints)
