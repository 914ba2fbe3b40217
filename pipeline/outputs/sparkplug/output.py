"""The `sparkplug` output."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pipeline.model.errors import UserError
from pipeline.model.output import Cursor, Note, Output, OutputError
from pipeline.model.records import Record
from pipeline.outputs.sparkplug.settings import SparkplugSettings

if TYPE_CHECKING:
    from pipeline.outputs.sparkplug.session import EdgeSession, Lasting


class SparkplugOutput(Output[SparkplugSettings]):
    settings_model = SparkplugSettings
    notes_each_poll = False
    _lasting: "Lasting | None" = None
    _session: "EdgeSession | None" = None

    async def run(self, cursor: Cursor) -> None:
        from pipeline.outputs.sparkplug.session import EdgeSession, Lasting

        try:
            self._lasting = self._lasting or Lasting(self.settings, self.context)
        except UserError as error:
            raise OutputError(str(error)) from None
        self._session = EdgeSession(self.settings, self.context, self._lasting, cursor)
        try:
            await self._session.run()
        finally:
            self._session = None

    def notes(self, record: Record) -> Iterable[Note]:
        if self._session:
            self._session.note(record)
        return ()
