"""The code in the manual is the example's, and its test passes."""

import re

from tests.support.examples import EXAMPLES

PAGE = (EXAMPLES.parent / "docs" / "writing-an-output.md").read_text()


async def test_the_manual_agrees_with_the_example(tmp_path, monkeypatch):
    core, test = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert core in (EXAMPLES / "jsonl" / "ringway_jsonl.py").read_text()
    monkeypatch.syspath_prepend(EXAMPLES / "jsonl")
    names = {}
    exec(test, names)
    await names["test_a_change_is_appended"](tmp_path)
