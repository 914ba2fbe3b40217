"""The keys of a `sparkplug` output."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Annotated

from pydantic import AfterValidator, Field

from pipeline.config.sections.broker import BrokerSettings, Version
from pipeline.model.access import matcher
from pipeline.model.output import OutputSettings
from pipeline.model.settings import Duration, Listed, Mistake, Size
from pipeline.model.tag import Tag
from pipeline.mqtt.message import FORBIDDEN

CONNECTED = "._status.connected"


def _one_level(text: str) -> str:
    if set(text) & set("+/#") or FORBIDDEN.search(text):
        raise ValueError("Sparkplug allows no +, / or # here, and no control character")
    return text


Id = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_one_level)]


class SparkplugSettings(OutputSettings, BrokerSettings):
    version: Version = Field("3.1.1", description="Of MQTT: 3.1.1 or 5.")
    group: Id = Field(description="The Sparkplug group ID.")
    node: Id | None = Field(None, description="The edge node ID, unique in its group. Default: the gateway's name.")
    primary_host: Id | None = Field(None, description="The ID of the host for which values are kept while it is away.")
    host_timeout: Duration = Field(
        50.0, le=3600, description="How long the broker may take to notice that the primary host is gone."
    )
    replay_rate: int = Field(300_000, ge=100, description="The most historical values that are sent in a second.")
    metric_aliases: bool = Field(True, description="Data messages name a metric by a number from its birth.")
    max_size: Size = Field(2**17, ge=1024, le=2**24, description="The largest data message. A birth is never split.")
    writes: Listed[str] = Field([], description="Patterns of the writable tags that hosts may write. Default: none.")

    def identities(self, gateway: str) -> dict[str, object]:
        return super().identities(gateway) | {"`group` and `node`": (self.group, self.node or gateway)}

    def watched(self) -> Sequence[str]:
        return [f"*{CONNECTED}"]

    def mistakes(self, tags: Mapping[str, Tag]) -> Iterable[Mistake]:
        yield from super().mistakes(tags)
        if self.group == "STATE":
            yield Mistake(("group",), "Sparkplug keeps STATE for its hosts; choose another group")
        for row, pattern in enumerate(self.writes):
            heads = accumulate(pattern.split("."), "{}.{}".format)  # a device's name may hold dots
            may_be_found_later = pattern.endswith("*") and any(head + CONNECTED in tags for head in heads)
            if pattern == "*" or may_be_found_later:
                continue
            if not (names := list(filter(matcher(pattern), tags))):
                yield Mistake(("writes", row), f'{pattern[:100]!r} matches no tag or alias; "*" is every writable tag')
            elif not any(tags[name].spec.writable for name in names):
                yield Mistake(("writes", row), f"{names[0]} is read-only; give the tag `writable: true`")
