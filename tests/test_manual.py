"""The manual's commands exist, its links lead somewhere, its configs load, and its first steps work as written."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from pipeline.cli.app import build_app
from tests.support.gateway import RINGWAY, free_port, ringway, wait_until
from tests.support.manual import mistakes, yaml_blocks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def commands(page):
    blocks = re.findall(r"(?s)```(?:sh|bash|console)\n(.*?)```", page.read_text("utf-8"))
    lines = re.findall(r"(?m)^[ $]*ringway (.*)$", "".join(blocks).replace("\\\n", " "))
    return [shlex.split(re.split(r" [>|&]", line)[0], comments=True) for line in lines]


def parse(words):
    command = typer.main.get_command(build_app(words[0]))
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("ringway", list(words))


@each_page
def test_the_commands_shown_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in commands(page):
        for name in filter(re.compile(r"[\w-]+\.[A-Za-z]\w+").fullmatch, words):
            Path(name).touch()  # a file that the reader brings
        parse(words)


def test_a_command_that_does_not_exist_would_be_noticed():
    assert ["doctor", "line1.yaml"] in commands(ROOT / "docs/monitoring.md")
    with pytest.raises(Exception, match="--twice"):
        parse(["top", "--twice"])


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@each_page
def test_links_lead_somewhere(page):
    assert list(dead_links(page)) == []


def test_a_dead_link_would_be_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text("# A `top`, too\n[a](#a-top-too) [b](a.md#bottom) [c](c.md)")
    assert list(dead_links(page)) == ["a.md#bottom", "c.md"]


@each_page
def test_the_yaml_shown_loads(page, tmp_path, monkeypatch):
    for text in yaml_blocks(page):
        assert mistakes(text, tmp_path, monkeypatch) == "", text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("spool: {max_sise: 1GiB}", "max_sise"),
        ("alarms: {hot: {when: oven.tmp > 1}}", "oven.tmp"),
        ("steps: {a: {next: nowhere}}", "nowhere"),
        ("- wiat: oven.running", "wiat"),
    ],
)
def test_a_mistake_in_yaml_would_be_noticed(text, cause, tmp_path, monkeypatch):
    assert cause in mistakes(text, tmp_path, monkeypatch)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_a_first_device_as_written(tmp_path, monkeypatch):
    """Only the ports and the gateway's name differ, so that it can run beside anything else."""
    port, printed = str(free_port()), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RINGWAY_NAME", f"manual-{port}")
    monkeypatch.setenv("RINGWAY_OPCUA__ENDPOINT", f"opc.tcp://127.0.0.1:{free_port()}")
    with ExitStack() as stack:
        for words in commands(ROOT / "docs/first-device.md"):
            words = [port if word == "5020" else word for word in words]
            if words[0] in ("simulate", "run"):
                log = tmp_path / words[0]
                output = stack.enter_context(log.open("wb"))
                stack.callback(stack.enter_context(subprocess.Popen([RINGWAY, *words], stderr=output)).terminate)
                awaited = ["is running", "oven: connected"][: 1 + (words[0] == "run")]
                wait_until(lambda log=log, awaited=awaited: all(text in log.read_text() for text in awaited))
                continue
            result = ringway(*words)
            assert result.returncode == 0, result.stderr
            printed[words[0]] = result.stdout
            if words[0] == "init":
                Path(words[1]).write_text(Path(words[1]).read_text("utf-8").replace("5020", port), "utf-8")
        [example] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/state-api.md").read_text("utf-8"))
        assert re.search(r"oven.temp \d+\.\d Good", subprocess.check_output([sys.executable, "-c", example], text=True))
    assert re.search(r"ABCD +float32 +2.5", printed["read"])
    assert "1/1 devices up" in printed["top"]
    assert re.fullmatch(r"nothing changed\n.*overridden by RINGWAY_OPCUA__ENDPOINT.*\n", printed["reload"])
