"""Who is asking: a name for the access log, roles, and tenants."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import get_args

from backtrail.errors import BacktrailError
from backtrail.settings import Role, Settings


class NotAllowedError(BacktrailError):
    """The asker lacks a role. The same request can succeed only with another token."""


@dataclass(frozen=True, kw_only=True)
class Asker:
    name: str
    roles: Collection[Role]
    tenants: frozenset[str] | None  # None: every tenant
    is_operator: bool = False  # holds the deployment's own credentials, and did not sign in with a token
    may_switch_to: Sequence[str] = ()  # after single sign-on: the tenants in which the person has any role

    @classmethod
    def operator(cls, settings: Settings) -> "Asker":
        """Whoever runs a command or a `Client`, or opens a console that has no tokens."""
        tenants = frozenset([settings.tenant]) if settings.tenant else None
        return cls(name=settings.own_actor, roles=get_args(Role), tenants=tenants, is_operator=True)

    @property
    def tenant(self) -> str | None:
        """The asker's tenant, if there is exactly one. None does not mean that every tenant may be read."""
        return next(iter(self.tenants)) if self.tenants and len(self.tenants) == 1 else None

    @property
    def may_read_payloads(self) -> bool:
        return "payloads" in self.roles

    def may_see(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants

    def require(self, role: Role) -> None:
        """The role `payloads` includes `metadata`."""
        if role not in self.roles and not (role == "metadata" and self.may_read_payloads):
            raise NotAllowedError(f"{'your groups lack' if self.may_switch_to else 'this token lacks'} the role {role}")
