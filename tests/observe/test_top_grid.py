"""The table of `top` keeps its cursor in sight, also when a key comes before the screen is laid out anew."""

import pytest
from textual.app import App

from pipeline.observe.top.grid import Grid
from pipeline.observe.top.tables import Table, cell
from tests.observe.test_running_gateway import shows

ROWS = 100


class OneGrid(App):
    CSS = "Grid { height: 1fr; }"

    def compose(self):
        yield Grid("main")


def table(width):
    return Table("Alarms", ("alarm", "message"), [[cell(f"zone{row:02}"), cell("x" * width)] for row in range(ROWS)])


@pytest.mark.parametrize("width", [10, 200])
async def test_end_at_the_moment_that_the_rows_arrive(width):
    app = OneGrid()
    async with app.run_test(size=(80, 24)):
        grid = app.query_one(Grid)
        grid.show(table(width))
        grid.action_move(ROWS)
        await shows(app, "zone99")
        assert grid.cursor == ROWS - 1
        assert grid.vertical_scrollbar.position == grid.scroll_y > 0


async def test_the_scroll_bar_of_a_table_that_widens_does_not_hide_the_cursor():
    app = OneGrid()
    async with app.run_test(size=(80, 24)) as pilot:
        grid = app.query_one(Grid)
        grid.show(table(10))
        await pilot.pause()
        await pilot.press("end")
        await shows(app, "zone99")
        grid.show(table(200))
        await pilot.pause()
        assert grid.show_horizontal_scrollbar
        await shows(app, "zone99")
        assert grid.cursor == ROWS - 1
