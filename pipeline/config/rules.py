"""The alarms and calculated tags of the top level, of which a compile checks only those that are new to its memo."""

from collections.abc import Mapping

from pipeline.config.document import Map
from pipeline.config.memo import Memo, NotedTags
from pipeline.config.sections.gateway import RULE_SECTIONS, GatewaySettings
from pipeline.config.validation import mistakes_below
from pipeline.model.tag import Tag


class Rules:
    def __init__(self, root: Map, memo: Memo) -> None:
        self._root, self._memo = root, memo
        self._keys = {
            kind: {name: memo.key(kind, node) for name, node in nodes.items()}
            for kind in RULE_SECTIONS
            if memo.is_on and isinstance(nodes := root.get(kind), Map)
        }

    def without_known(self) -> Map:
        """The document."""
        root = self._root.over()
        for kind, keys in self._keys.items():
            nodes = root[kind]
            root[kind] = unknown = Map(nodes.line)
            for name, key in keys.items():
                if not self._memo.get(key):
                    unknown.put(name, nodes[name], nodes.line_of(name))
        return root

    def with_known(self, settings: GatewaySettings) -> GatewaySettings:
        """Puts back what `without_known` left out."""
        sections = {}
        for kind, keys in self._keys.items():
            new, known = getattr(settings, kind), map(self._memo.get, keys.values())
            entries = ((name, it.settings if it else new.get(name)) for name, it in zip(keys, known, strict=True))
            sections[kind] = {name: entry for name, entry in entries if entry}
        return settings.model_copy(update=sections)

    def right_ones(self, settings: GatewaySettings, tags: Mapping[str, Tag]) -> set[int]:
        """The ids of entries that agree with the tags, and so need no further check."""
        right = set()
        for kind, keys in self._keys.items():
            for name, entry in getattr(settings, kind).items():
                if not self._memo.still_right(keys[name]):
                    if any(mistakes_below(entry, noted := NotedTags(tags))):
                        continue
                    self._memo.put(keys[name], noted.checked(entry))
                right.add(id(entry))
        return right
