"""The live screens. Text is only ever shown as `Text`, so that none of it is taken for markup."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Event, Key
from textual.timer import Timer
from textual.widgets import Input, Static

from pipeline.formats.text import printable
from pipeline.model.errors import UserError
from pipeline.observe.alarm_client import DONE, Alarm, act, shelving_seconds
from pipeline.observe.top import tables
from pipeline.observe.top.grid import Grid
from pipeline.observe.top.stream import INTERVAL, Stream
from pipeline.observe.top.tables import Table

PAGES = list(tables.pages({}))
SPARK_LENGTH = 6
WINDOW = 500  # rows of tags or alarms that are fetched, around those on the screen
HOTTEST = 20
_SETTLE = 0.15  # seconds for which scrolling or typing must rest before the gateway is asked
_WORDY = ("last error", "message", "cause", "error")
_QUESTIONS = {"shelve": "For how long, as in 8h? Empty: until it clears."}
_ALARM_KEYS = "a Acknowledge  c Confirm  h Shelve  u Unshelve"
_HELP = [
    (f"1 to {len(PAGES)}", ", ".join(PAGES)),
    ("arrows", "move; left and right scroll a wide table"),
    ("PgUp, PgDn", "move by a screen; Home and End go to the first and last row"),
    ("tab", "go to the other table of the page"),
    ("enter, b", "on a device: its live tags; only its Bad ones"),
    ("a, c, h, u", "on an alarm: acknowledge, confirm, shelve, unshelve"),
    ("s, r", "sort by the next column; reverse the order"),
    ("/", "filter rows by text"),
    ("esc", "clear the filter, then go back"),
    ("q", "quit"),
    ("Bad", "how many tags of the device have no value"),
    ("ms/target", "the last poll's time against its period; SLOW when it is longer"),
    ("overruns", "polls skipped because the one before was late"),
    ("ring", "values waiting for the publisher; a full ring drops them"),
]


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#main"
    CSS = """
    #headline { text-style: bold; height: 1; }
    #warning { text-style: bold reverse; max-height: 3; }
    #upper { height: auto; max-height: 45%; }
    #main { height: 1fr; }
    #detail { max-height: 3; }
    #status { max-height: 2; text-style: bold; }
    #keys { height: 1; }
    #filter, #answer { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *[Binding(str(number), f"page('{page}')") for number, page in enumerate(PAGES, 1)],
        Binding("question_mark", "page('Help')"),
        *[Binding(key, f"ask('{action}')") for key, action in zip("achu", DONE, strict=True)],
        Binding("enter", "open('Plant')"),
        Binding("b", "open('Bad')"),
        Binding("s", "sort"),
        Binding("r", "reverse"),
        Binding("slash", "filter"),
        Binding("escape", "leave"),
        Binding("q", "quit"),
    ]

    def __init__(self, socket_path: Path, interval: float = INTERVAL) -> None:
        super().__init__()
        self._path, self._interval = socket_path, interval
        self._state: dict[str, Any] | None = None
        self._fault = ""
        self._series: dict[str, tuple[deque[float], float]] = {}
        self._rates: deque[float] = deque([0.0], maxlen=12)
        self._last_count: tuple[float, int] | None = None
        self._page = PAGES[0]
        self._device: str | None = None  # whose tags are shown
        self._window: dict[str, Any] = {}  # the tags or alarms that were fetched
        self._offset = 0  # of the window that was asked for
        self._settling: Timer | None = None
        self._asked: tuple[str, Alarm] | None = None  # an action that waits for its comment or time
        self._notice = ""
        self._keys: asyncio.Queue[Key] = asyncio.Queue()
        self._streams: dict[str, Stream] = {}
        self._sort_column, self._reverse, self._filter = -1, False, ""
        self._upper, self._main = Grid("upper"), Grid("main")

    def compose(self) -> ComposeResult:
        yield from (Static(id="headline"), Static(id="warning"), self._upper, self._main, Static(id="detail"))
        yield from (Static(id="status"), Input(placeholder="filter", id="filter", compact=True))
        yield from (Input(id="answer", compact=True), Static(id="keys"))

    def on_mount(self) -> None:
        self._follow_state(self._page)
        self.run_worker(self._take_keys())

    async def on_event(self, event: Event) -> None:
        if isinstance(event, Key) and not event.is_forwarded:
            self._keys.put_nowait(event)
        else:
            await super().on_event(event)

    async def _take_keys(self) -> None:
        """One at a time. Textual would send all of a burst to the widget that has the focus when the first comes."""
        while True:
            key = await self._keys.get()
            path = (self.focused or self.screen).ancestors_with_self
            await super().on_event(key)
            for node in 2 * path:  # the key rises to the app, and then so does what its binding has posted
                passed = asyncio.Event()
                if node.call_later(passed.set):
                    await passed.wait()

    def on_unmount(self) -> None:
        for stream in self._streams.values():
            stream.stop()

    def _follow_state(self, page: str) -> None:
        """Counting changes is work for the publisher, so it is asked for only while it is shown."""
        self._last_count = None
        self._follow("state", self._take_state, limit=HOTTEST if page == "Hot" else 0)

    def _follow(self, view: str, take: Callable[[Any], None], **request: Any) -> None:
        def on_loop(document: Any) -> None:
            if self._streams.get(view) is stream and self.is_running:
                take(document)
                self._draw()

        def deliver(document: Any) -> None:
            with suppress(RuntimeError):  # the app has ended
                self.call_from_thread(on_loop, document)

        self._unfollow(view)
        stream = self._streams[view] = Stream(self._path, deliver, view=view, interval=self._interval, **request)

    def _unfollow(self, view: str) -> None:
        if view in self._streams:
            self._streams.pop(view).stop()

    def _take_state(self, state: Any) -> None:
        if isinstance(state, UserError) or "error" in state:
            self._fault = f"! These figures are old: {state if isinstance(state, UserError) else state['error']}"
            return
        self._state, self._fault, old = state, "", self._series
        self._series = {}
        for name, value, ceiling in tables.series(state):
            values = old[name][0] if name in old else deque([0.0] * SPARK_LENGTH, SPARK_LENGTH)
            values.append(value)
            self._series[name] = values, ceiling
        now, count = time.monotonic(), state["counters"]["dispatched"]
        if self._last_count:
            self._rates.append(max(0, count - self._last_count[1]) / (now - self._last_count[0]))
        self._last_count = now, count

    def _take_window(self, window: Any) -> None:
        self._window = {"paused": str(window)} if isinstance(window, UserError) else window  # no old value stays
        if self._offset and self._offset >= self._window.get("total", self._offset + 1):  # the list has shrunk
            self._fetch(max(0, self._window["total"] - WINDOW))

    @property
    def _fetches(self) -> bool:
        """Whether the table may be too long to hold, so that the gateway filters it and sends a window of it."""
        return bool(self._device) or self._page in ("Alarms", "Bad")

    def _fetch(self, offset: int) -> None:
        self._unfollow("tags")
        self._unfollow("alarms")
        self._offset, window = offset, {"offset": offset, "limit": WINDOW}
        if self._page == "Alarms":
            self._follow("alarms", self._take_window, search=self._filter, **window)
        elif self._fetches:
            which = {"device": self._device, "pattern": f"*{self._filter}*", "bad": self._page == "Bad"}
            self._follow("tags", self._take_window, **which, **window)

    def _fetch_soon(self) -> None:
        if self._settling:
            self._settling.stop()
        self._settling = self.set_timer(_SETTLE, lambda: self._fetch(max(0, self._main.in_view.start - WINDOW // 3)))

    def _tables(self, state: dict[str, Any]) -> list[Table]:
        if self._page == "Help":
            return [Table("Help", ("key or column", "meaning"), [list(map(tables.cell, line)) for line in _HELP])]
        if not self._fetches:
            return tables.pages(state, self._sparkline)[self._page]()
        window = self._window
        if self._page == "Alarms":
            table = tables.alarms(window.get("alarms", ()))
        else:
            table = (tables.bad_tags if self._page == "Bad" else tables.tags)(window.get("entries", ()))
        # The length outlasts a pause of the gateway, and so does the place that was scrolled to.
        total = window.get("total", self._main.table.length if window else 0)
        return [table._replace(offset=window.get("offset", 0), total=total)]

    def _sparkline(self, name: str) -> str:
        return tables.sparkline(*self._series[name])

    def _arranged(self, table: Table) -> Table:
        if table.length > len(table.rows):
            return table
        wanted, rows, columns = self._filter.lower(), table.rows, list(table.columns)
        if wanted and not self._fetches:
            rows = [row for row in rows if any(wanted in cell.text.lower() for cell in row)]
        if self._sort_column >= 0:
            rows = sorted(rows, key=lambda row: row[self._sort_column].order)
            columns[self._sort_column] += "▼" if self._reverse else "▲"
        return Table(table.title, columns, rows[::-1] if self._reverse else rows)

    def _draw(self) -> None:
        self._say("warning", self._fault or (tables.warning(self._state) if self._state else ""))
        tabs = [f"[{page}]" if page == self._page else f"{number} {page}" for number, page in enumerate(PAGES, 1)]
        keys = "  ".join([*tabs, "? Help", "q Quit"])
        if len(keys) > self.size.width:
            keys = " ".join([*(tab.replace(" ", "") for tab in tabs), "? Help", "q Quit"])
        self._say("keys", keys)
        if self._state is None:
            return
        rate = f"{self._rates[-1]:,.0f}/s {tables.sparkline(self._rates)}"
        self._say("headline", f"{tables.headline(self._state)}, {rate}")
        *upper, main = self._tables(self._state)
        self._upper.display = bool(upper)
        for table in upper:
            self._upper.show(table)
        self._main.show(self._arranged(main))
        self._describe_row()

    def _say(self, line: str, text: str) -> None:
        widget = self.query_one(f"#{line}", Static)
        widget.update(Text(printable(text)))
        widget.display = bool(text)

    def _describe_row(self) -> None:
        """The last column is often wider than the screen, so that of the chosen row is repeated in full."""
        table, chosen = self._main.table, self._main.chosen
        self._say("detail", chosen[-1].text if chosen and table.columns[-1].startswith(_WORDY) else "")
        status = []
        if self._fetches and "total" in self._window:
            status.append(f"{self._main.cursor + 1:,} of {table.length:,}" if table.length else "Nothing to list")
            status += [_ALARM_KEYS] if self._page == "Alarms" and table.length else []
        elif self._fetches:
            status.append(self._window.get("paused") or "Asking the gateway…")
        self._say("status", self._notice or "  ".join(status))

    def on_grid_moved(self) -> None:
        shown = self._main.in_view
        if self._fetches and shown and not self._offset <= shown.start <= shown.stop <= self._offset + WINDOW:
            self._fetch_soon()
        self._describe_row()

    def on_key(self) -> None:
        if self._notice and not self._asked:
            self._tell("")

    def _tell(self, notice: str) -> None:
        self._notice = notice
        self._describe_row()

    def _show(self, page: str, device: str | None = None) -> None:
        if (page == "Hot") != (self._page == "Hot"):
            self._follow_state(page)
        self._page, self._device, self._notice = page, device, ""
        self._sort_column, self._reverse = -1, False
        self._close_question()
        self._close_filter()

    def _set_filter(self, text: str) -> None:
        self._filter, self._window = text, {}
        self._unfollow("tags")
        self._unfollow("alarms")
        self._draw()
        self._fetch_soon()

    def _close(self, box: Input) -> None:
        with box.prevent(Input.Changed):
            box.value, box.display = "", False
        self.screen.set_focus(self._main)

    def _close_filter(self) -> None:
        self._close(self.query_one("#filter", Input))
        self._set_filter("")

    def _close_question(self) -> None:
        self._asked = None
        self._close(self.query_one("#answer", Input))
        self._tell("")

    def _open(self, name: str) -> None:
        box = self.query_one(f"#{name}", Input)
        box.display = True
        self.screen.set_focus(box)

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input.id == "filter":
            self._set_filter(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.input.id == "answer" and (asked := self._asked):
            self._close_question()
            self.run_worker(self._act(*asked, event.value.strip()))
        self.screen.set_focus(self._main)

    async def _act(self, action: str, alarm: Alarm, answer: str) -> None:
        try:
            seconds = shelving_seconds(answer) if action == "shelve" and answer else None
            results = act(self._path.parent, action, [alarm], "" if action == "shelve" else answer, seconds)
            [(name, why)] = await asyncio.to_thread(list, results)
        except UserError as error:
            self._tell(f"! {error}")
        else:
            self._tell(f"! {name}: {why}" if why else f"{name}: {DONE[action]}")
            self._fetch(self._offset)

    def action_ask(self, action: str) -> None:
        """The question holds the alarm as it was shown, whatever the list does meanwhile."""
        if self._page == "Alarms" and (chosen := self._main.chosen):
            alarm = next(one for one in self._window["alarms"] if printable(one["alarm"]) == chosen[0].text)
            self._asked = action, alarm
            question = _QUESTIONS.get(action, "A comment, if you like.")
            self._tell(f"{action.capitalize()} {alarm['alarm']}? {question} Enter or Esc.")
            self._open("answer")

    def action_open(self, page: str) -> None:
        if self._main.table.title == "Devices" and (chosen := self._main.chosen):
            self._show(page, chosen[0].text)

    def action_page(self, page: str) -> None:
        self._show(page)

    def _can_sort(self) -> bool:
        if too_long := self._main.table.length > len(self._main.table.rows):
            self._tell(f"Only {WINDOW} rows can be sorted. Filter them first, with /")
        return not too_long

    def action_sort(self) -> None:
        if self._can_sort():
            named = [at for at, column in enumerate(self._main.table.columns) if column and at > self._sort_column]
            self._sort_column = named[0] if named else -1
            self._draw()

    def action_reverse(self) -> None:
        if self._can_sort():
            self._reverse = not self._reverse
            self._draw()

    def action_filter(self) -> None:
        self._open("filter")

    def action_leave(self) -> None:
        if self._asked:
            self._close_question()
        elif self.query_one("#filter").display:
            self._close_filter()
        else:
            self._show(PAGES[0])
