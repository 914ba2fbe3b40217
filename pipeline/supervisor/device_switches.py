"""Takes devices out of service and back, for a gateway that runs."""

import asyncio
import logging
from contextlib import suppress

from pipeline.auth.audit import audit
from pipeline.config.disabled import DisabledDevices
from pipeline.model.errors import UserError
from pipeline.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


class DeviceSwitches:
    def __init__(self, supervisor: Supervisor) -> None:
        """Call it with the state directory claimed, and before the supervisor starts."""
        self._supervisor = supervisor
        self._store = DisabledDevices.mended(supervisor.configured)
        supervisor.begin_without(self._store.names())
        for switch in self._store.unaudited:
            _audit(switch.device, switch.enabled, switch.user, "Good", asked=switch.time)
        with suppress(UserError):  # a full disk must not stop the start
            self._store.mark_audited()
        for switch in self._store.disabled.values():
            if switch.device in supervisor.plan.devices:
                log.warning("%s is out of service: %s disabled it at %s", switch.device, switch.user, switch.time)

    async def switch(self, names: list[str], enabled: bool, user: str) -> list[str]:
        """Returns those for which it is a change. On return the devices' workers have let go of them."""
        plan = self._supervisor.configured
        try:
            changed = await asyncio.to_thread(self._store.switch, plan, names, enabled, user, audited=True)
        except UserError as error:
            for name in names:
                _audit(name, enabled, user, "refused", reason=str(error))
            raise
        for name in names:
            _audit(name, enabled, user, "Good")
        self._supervisor.disabled = self._store.names()
        await self._supervisor.apply()
        return changed


def _audit(name: str, enabled: bool, user: str, outcome: str, **details: str) -> None:
    audit("enable device" if enabled else "disable device", user, "cli", outcome, device=name, **details)
