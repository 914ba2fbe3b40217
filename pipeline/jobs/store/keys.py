"""Every Redis key. A user's text comes last in a key or is hashed, so no name can reach another's key."""

import hashlib
import json

from pipeline.jobs.rules.states import State

FORMAT = 1


class Keys:
    def __init__(self, prefix: str) -> None:
        self._root = root = f"{prefix}:v{FORMAT}:"
        self.events = root + "events"  # stream
        self.event_count = root + "event-count"
        self.event_sizes = root + "event-sizes"  # list, oldest first
        self.event_bytes = root + "event-bytes"  # their sum
        self.receipts = root + "receipts"  # their keys by expiry; `receipts-bytes` has the sum of their sizes
        self.age_clock = root + "age-clock"
        self.fence_count = root + "fence-count"
        self.probe = root + "probe"  # written to learn whether changes are taken
        self.recipes = root + "recipes"  # hash: id to JSON
        self.finished = root + "finished"  # by the age clock at their end

    def job(self, job_id: str) -> str:
        """A hash: `job`, `rev` and `value:NAME`; while the job is active also `fence`, `recipe`, `progress`,
        `heartbeat` and `heartbeat_at`.
        """
        return f"{self._root}job:{job_id}"

    def lease(self, job_id: str) -> str:
        return f"{self._root}lease:{job_id}"

    def configured_recipes(self, gateway: str) -> str:
        return f"{self._root}configured-recipes:{gateway}"

    def offers(self, recipe_id: str) -> str:
        """A hash: each gateway whose config has this recipe, to the JSON of its version."""
        return f"{self._root}offers:{recipe_id}"

    def receipt(self, name: str) -> str:
        return f"{self._root}receipt:{name}"

    # The indexes are sorted sets.

    def in_state(self, state: State, station: str | None) -> str:
        return f"{self._root}state:{state:d}:{station or ''}"

    def with_work_master(self, work_master: str) -> str:
        return f"{self._root}work-master:{work_master}"

    def with_parameter(self, name: str, text: str) -> str:
        return f"{self._root}parameter:{_digest(name, text)}"

    def unfinished(self, station: str) -> str:
        return f"{self._root}unfinished:{station}"

    def queue(self, station: str) -> str:
        return f"{self._root}queue:{station}"

    def active(self, station: str) -> str:
        return f"{self._root}active:{station}"

    # For the consumers of events and commands.

    def cursor(self, consumer: str) -> str:
        return f"{self._root}cursor:{consumer}"

    def cursor_lease(self, consumer: str) -> str:
        return f"{self._root}cursor-lease:{consumer}"

    def message(self, user: str, source: str, message_id: str) -> str:
        """A hash: `begun`, then `answer`."""
        return f"{self._root}message:{_digest(user, source, message_id)}"

    def message_lease(self, user: str, source: str, message_id: str) -> str:
        return f"{self._root}message-lease:{_digest(user, source, message_id)}"


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]
