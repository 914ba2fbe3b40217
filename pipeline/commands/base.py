"""What a message or a call may ask for. Rights and audit are those of the job service and the write router."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline.auth.audit import audit
from pipeline.commands.refusal import Refusal, malformed
from pipeline.model.access import Identity, Role
from pipeline.model.wording import in_plain_words
from pipeline.publisher.budget import Share
from pipeline.publisher.deadline import Origin
from pipeline.publisher.hub import Hub

if TYPE_CHECKING:
    from pipeline.jobs.api import Jobs

TYPE_PREFIX = "ringway."  # a command's CloudEvents type is this and its name
Answer = dict[str, Any]


class Arguments(BaseModel):
    """The keys of a command's body. Their order is that of the RPC method's parameters."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


@dataclass(frozen=True)
class Request:
    identity: Identity
    origin: Origin
    share: Share  # of the byte budget
    subject: str | None = None  # the one station or device that the command may touch
    once: tuple[str, int] | None = None  # a name under which a repeated job call is harmless, and for how many seconds
    caller: object = field(default_factory=object)  # one caller's job calls are made in the order in which they began


@dataclass(frozen=True)
class Command:
    kind: Literal["jobs", "writes", "reads", "alarms"]
    arguments: type[Arguments]
    run: Callable[[Request, Any], Awaitable[Answer]]  # raises Refusal
    changes: bool = False
    halts: bool = False  # it brings a machine to rest


def parse_arguments(model: type[BaseModel], data: object) -> Any:
    try:
        return model.model_validate({} if data is None else data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(key)[:60] for key in first["loc"]) or "the body"
        why = in_plain_words(first)
        raise malformed(f"{where}: {why} (it takes: {', '.join(model.model_fields) or 'nothing'})") from None


def audit_refused_change(user: str, via: str, refusal: Refusal, **which: str) -> None:
    audit("command", user, via, refusal.code, **which, why=str(refusal)[:500])


def find_jobs(hub: Hub) -> "Jobs | None":
    if not hub.plan.settings.jobs:
        return None
    from pipeline.jobs.api import Jobs  # which loads the Redis client

    return hub.find(Jobs)


@contextmanager
def holding(share: Share, size: int) -> Iterator[None]:
    if size and not share.take(size):
        why = f"the reply would take {size:,} bytes, more than is left for this client; ask for less at a time"
        raise Refusal("reply_too_large", why)
    try:
        yield
    finally:
        share.release(size)


def need(identity: Identity, role: Role) -> None:
    if identity.role < role:
        raise Refusal("denied", f"{identity.name} needs {role.name.lower()} rights")
