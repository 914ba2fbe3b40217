"""A table that scrolls. Only the lines on the screen are drawn, so its length costs nothing."""

from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from pipeline.observe.top.tables import Cell, Table, same_row

_WIDEST = 300  # characters of a column
_NOT_FETCHED = [Cell("…", (1, ""))]


class Grid(ScrollView, can_focus=True):
    DEFAULT_CSS = "Grid { scrollbar-size: 1 1; overflow: auto auto; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("pageup", "turn(-1)"),
        Binding("pagedown", "turn(1)"),
        Binding("home", "move(-1_000_000_000)"),
        Binding("end", "move(1_000_000_000)"),
    ]

    class Moved(Message):
        """The cursor has moved, or other rows are in view."""

    def __init__(self, name: str) -> None:
        super().__init__(id=name)
        self.table = Table("", (), [])
        self.cursor = 0
        self._widths: list[int] = []

    @property
    def chosen(self) -> list[Cell] | None:
        return self.table.row(self.cursor)

    @property
    def in_view(self) -> range:
        top = self.scroll_offset.y
        return range(top, min(top + self._rows_in_view, self.table.length))

    @property
    def _rows_in_view(self) -> int:
        return max(1, self.scrollable_content_region.height - 1)  # the heading stays

    def show(self, table: Table) -> None:
        shown, self.table = self.table, table
        headings = [cell_len(heading) for heading in table.columns]
        # Columns do not shrink, or they would twitch with every value.
        before = self._widths if (shown.title, len(shown.columns)) == (table.title, len(headings)) else headings
        cells = ([cell_len(cell.text) for cell in row] for row in table.rows)
        self._widths = [min(max(column), _WIDEST) for column in zip(headings, before, *cells, strict=True)]
        self.virtual_size = Size(sum(width + 2 for width in self._widths if width), table.length + 1)
        if shown.title != table.title:
            self.scroll_to(0, 0, animate=False, immediate=True)
        if (row := self._within(same_row(shown, self.cursor, table))) != self.cursor:
            self._go_to(row)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        at, style = top + y - 1, self.rich_style
        if not y:
            cells, style = [Cell(heading, (1, "")) for heading in self.table.columns], style + Style(reverse=True)
        elif at < self.table.length:
            cells = self.table.row(at) or _NOT_FETCHED
            style += Style(bold=True, underline=True) if at == self.cursor and self.has_focus else Style()
        else:
            cells = []
        alarming = style + Style(bold=True, color=None if self.app.no_color else "red")  # it would be the dimmest grey
        segments = [
            Segment(f" {_fitted(cell, width)} ", alarming if cell.alarming else style)
            for cell, width in zip(cells, self._widths, strict=False)
            if width
        ]
        return Strip(segments).crop_extend(left, left + self.size.width, style)

    def action_move(self, rows: int) -> None:
        self._go_to(self._within(self.cursor + rows))

    def action_turn(self, screens: int) -> None:
        self.action_move(screens * self._rows_in_view)

    def on_click(self, event: events.Click) -> None:
        if event.y:
            self._go_to(self._within(self.scroll_offset.y + event.y - 1))

    def on_focus(self) -> None:
        self.refresh()

    def on_blur(self) -> None:
        self.refresh()

    def on_resize(self) -> None:
        self._go_to(self.cursor)

    def watch_show_vertical_scrollbar(self) -> None:
        """Textual refuses to scroll until a layout has shown the bar, and a key may come before that."""
        self._go_to(self.cursor)

    def watch_show_horizontal_scrollbar(self) -> None:
        """It takes the place of the last row."""
        self._go_to(self.cursor)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        """The wheel and the scroll bar take the cursor along, so that no key acts on a row that is out of sight."""
        super().watch_scroll_y(old_value, new_value)
        if shown := self.in_view:
            self.cursor = min(max(self.cursor, shown.start), shown.stop - 1)
        self.post_message(self.Moved())

    def _within(self, row: int) -> int:
        return max(0, min(row, self.table.length - 1))

    def _go_to(self, row: int) -> None:
        top = min(max(self.scroll_offset.y, row - self._rows_in_view + 1), row)
        self.scroll_to(y=top, animate=False, immediate=True)
        self.cursor = row
        self.refresh()
        self.post_message(self.Moved())


def _fitted(cell: Cell, width: int) -> str:
    return cell.text.rjust(width) if cell.order[0] == 0 else set_cell_size(cell.text, width)
