"""Compiles a gateway's config, at its start and at each reload, and knows which files the running plan came from."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.config.environment import UNSET
from pipeline.config.load import load_plan
from pipeline.config.memo import Memo
from pipeline.config.placement import pack
from pipeline.config.plan import Plan
from pipeline.config.sources import Sources
from pipeline.model.errors import UserError
from pipeline.runtime.tasks import paused_collector
from pipeline.supervisor import losses
from pipeline.supervisor.last_good import LastGood

log = logging.getLogger(__name__)

_WHOSE_ENVIRONMENT = (
    "A reload goes by the environment that the running gateway was started with. "
    "Restart it with the variable, or give the secret as {file: PATH}."
)


def compile_config(config: Path, sources: Sources, state_dir: Path | None = None, memo: Memo | None = None) -> Plan:
    with paused_collector(), sources.in_use():
        return pack(load_plan(config, state_dir, memo=memo or Memo()))


def needs_force(config: Path, reasons: list[str]) -> UserError:
    return UserError(f"{config} is refused: {'; '.join(reasons)}. If that is meant: ringway reload {config} --force")


class ConfigKeeper:
    """Only a service keeps a last good config. Whoever starts a gateway by hand is there to mend a mistake."""

    def __init__(self, config: Path, is_service: bool) -> None:
        self._config = config
        self._last_good = LastGood(config) if is_service else None
        self.sources = Sources()
        self._memo = Memo()
        self.fault = ""  # why the last good config runs in place of the file

    def first_plan(self) -> Plan:
        try:
            plan = compile_config(self._config, self.sources, memo=self._memo)
        except UserError as error:
            if not (kept := self._kept()):
                raise
            return self._fall_back(*kept, error)
        if not (self._last_good and (copy := self._last_good.read())) or copy == self.sources:
            return plan
        # A restart also puts a config into effect, however much that removes, unless there is a sign of an accident.
        refusal = self._last_good.refusal_of(self.sources)
        doubtful = refusal is not None or any(losses.shortened_files(copy, self.sources))
        if doubtful and (kept := self._kept()):
            reasons = refusal or losses.cut_files(copy, self.sources) + losses.mass_removals(kept[0], plan)
            if reasons:
                return self._fall_back(*kept, needs_force(self._config, reasons))
        return plan

    def next_plan(self, config: Path, sources: Sources, state_dir: Path) -> Plan:
        """For a reload. One at a time."""
        try:
            with paused_collector():
                return self._memo.renewed(partial(compile_config, config, sources, state_dir, self._memo))
        except UserError as error:
            if UNSET in str(error):
                raise UserError(f"{error}\n{_WHOSE_ENVIRONMENT}") from None
            raise

    def accept(self, sources: Sources) -> None:
        """The gateway runs what these files say."""
        self.sources, self.fault = sources, ""
        try:
            if self._last_good:
                self._last_good.keep(sources)
        except OSError as error:
            log.warning("this config could not be kept as the last good one: %s", error)

    def refuse(self, sources: Sources, reasons: list[str]) -> None:
        try:
            if self._last_good:
                self._last_good.note_refusal(sources, reasons)
        except OSError as error:
            log.warning("the next start may apply this config, since its refusal could not be stored: %s", error)

    def _kept(self) -> tuple[Plan, Sources] | None:
        if not (self._last_good and (copy := self._last_good.read())):
            return None
        try:
            # The first file is the config, which a reload may have taken from another place.
            plan = compile_config(Path(next(iter(copy.packed))), copy)
        except UserError:  # as when a secret or a certificate that it names is gone
            return None
        return replace(plan, path=self._config.absolute()), copy

    def _fall_back(self, plan: Plan, copy: Sources, error: UserError) -> Plan:
        self.sources, self.fault = copy, str(error)
        return plan
