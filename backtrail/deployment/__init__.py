"""The two deployments of one core. The settings alone choose between them, and clients are built here."""

from backtrail.deployment.base import Deployment
from backtrail.settings import Settings, load_settings


def open_deployment(settings: Settings | None = None) -> Deployment:
    settings = settings or load_settings()
    if settings.kafka:
        from backtrail.deployment.fleet import Fleet

        return Fleet(settings)
    from backtrail.deployment.embedded import Embedded

    return Embedded(settings)
