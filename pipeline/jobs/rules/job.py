"""A job's record, and what each cause does to it. Nothing here does I/O."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self

from pipeline.config.recipe import Recipe
from pipeline.jobs.rules.orders import JsonModel, Order, Parameter
from pipeline.jobs.rules.states import State

Hook = Literal["on_pause", "on_resume", "on_stop", "on_abort"]


class Duty(NamedTuple):
    """Actions that the job's owner still has to run."""

    hook: Hook
    id: str


class Job(JsonModel):
    order: Order
    station: str
    state: State
    rev: str  # differs after every change
    stored_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    user: str = ""  # who stored or started it last
    limits: tuple[tuple[str, ...], ...] = ()  # the tag patterns of each narrowed user who had a hand in it
    write_limits: tuple[tuple[str, ...], ...] = ()  # the same, for patterns that narrow only what a user changes
    needs_recipe: bool = False  # its order named one when it was accepted
    recipe: str = ""  # set when it begins
    recipe_version: str = ""
    duties: tuple[Duty, ...] = ()
    resend: bool = False  # whether the last Resume asked to send unconfirmed writes again
    result: Literal["unknown", "successful", "unsuccessful"] = "unknown"
    reason: str = ""  # why it is in this state

    @property
    def id(self) -> str:
        return self.order.id

    @property
    def active(self) -> bool:
        """Whether it takes up its station, which it does until the machine has been made safe."""
        return self.state in (State.Running, State.Interrupted) or bool(self.duties)

    @property
    def halting_duties(self) -> tuple[Duty, ...]:
        return tuple(duty for duty in self.duties if duty.hook != "on_resume")

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update={**fields, "rev": new_rev()})

    def moved(self, state: State, reason: str = "", **fields: Any) -> Self:
        if state is State.Running and self.started_at is None:
            fields["started_at"] = now()
        if state.finished:
            fields["ended_at"] = now()
        if state is State.Aborted:
            fields["result"] = "unsuccessful"
        if self.recipe and "duties" not in fields:
            fields["duties"] = self._duties_with(_HOOKS[state])
        return self.changed(state=state, reason=reason, **fields)

    def interrupted(self, why: str, safely: bool) -> Self:
        """By an outage. Unless `safely`, nothing is written beyond the safe writes that were due already."""
        if safely:
            return self.moved(State.Interrupted, why, resend=False)
        return self.moved(State.Interrupted, why, resend=False, duties=self.halting_duties)

    def _duties_with(self, hook: Hook) -> tuple[Duty, ...]:
        duties = self.halting_duties  # a machine that is to halt must not first be set going again
        return duties if duties and duties[-1].hook == hook else (*duties, Duty(hook, new_rev()))


_HOOKS: dict[State, Hook] = {
    State.Interrupted: "on_pause",
    State.Running: "on_resume",
    State.Ended: "on_stop",
    State.Aborted: "on_abort",
}


def makes_safe(recipe: Recipe) -> bool:
    return any(recipe.hook(hook) for hook in ("on_pause", "on_stop", "on_abort"))


@dataclass(frozen=True)
class Response:
    """A job with what it has recorded."""

    job: Job
    values: Mapping[str, Parameter]
    steps: tuple[str, ...] = ()  # those that are active

    def as_json(self) -> dict[str, Any]:
        job = self.job
        return {
            "id": job.id,
            "station": job.station,
            "state": job.state.name,
            "result": job.result,
            "reason": job.reason,
            "recipe": job.recipe,
            "recipe_version": job.recipe_version,
            "steps": list(self.steps),
            "user": job.user,
            "stored_at": job.stored_at.isoformat(),
            "started_at": job.started_at and job.started_at.isoformat(),
            "ended_at": job.ended_at and job.ended_at.isoformat(),
            "values": {name: parameter.value for name, parameter in self.values.items()},
            "order": job.order.as_json(),
        }


class JobEvent(NamedTuple):
    id: str  # its place in the stream
    number: int  # counts from 1, so a gap shows that events were trimmed
    cause: str  # a method, or Begin, Finish, Interrupt, Fail, Settle, Expire or Restore
    prior: Job | None  # None if the job is new
    response: Response  # the job afterwards, or as it last was if it is removed
    removed: bool
    user: str  # these two are empty where the gateway itself was the cause
    via: str
    time_ns: int
    size: int  # about the bytes that it takes

    @property
    def job(self) -> Job:
        return self.response.job

    def as_json(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "cause": self.cause,
            "prior_state": self.prior.state.name if self.prior else None,
            "removed": self.removed,
            "user": self.user,
            "job": self.response.as_json(),
        }


def now() -> datetime:
    return datetime.now(UTC)


def new_rev() -> str:
    return secrets.token_hex(8)
