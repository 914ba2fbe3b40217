"""The web page, left open in Chromium as on a control room's wall."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import expect

from pipeline.model.access import Role
from tests.support.browser import DESKTOP, chromium, sign_in
from tests.support.http_api import add_user


class Screens:
    """The overview, and the tags of a device. Playwright takes a thread's event loop, so it has a `thread`."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)

    @contextmanager
    def opened(self, state_dir: Path, port: int) -> Iterator["Screens"]:
        add_user(state_dir, "viewer", Role.READ)
        stack = ExitStack()
        with self.thread:
            try:
                self.thread.submit(self._open, stack, port).result()
                yield self
            finally:
                self.thread.submit(stack.close).result()

    def look(self) -> None:
        value = self._tags.locator(".row .value:not(:empty)").first
        expect(value).not_to_have_text(value.text_content())
        for page in (self._overview, self._tags):
            expect(page.locator("body:not(.stale)")).to_be_visible()

    def _open(self, stack: ExitStack, port: int) -> None:
        context = stack.enter_context(chromium()).new_context(base_url=f"http://127.0.0.1:{port}/", **DESKTOP)
        self._overview, self._tags = context.new_page(), context.new_page()
        sign_in(self._overview, "/", "viewer")
        self._tags.goto("/#/tags?device=d0")
