import asyncio
import json
from contextlib import nullcontext

import pytest

from pipeline.observe.server import _answer, checked, serve


@pytest.mark.parametrize("text", ["°C 😀\u2028", "a file named \udcff"])
async def test_any_text_is_answered_in_one_line_of_ascii(tmp_path, text):
    async def tell():
        return {"text": text}

    async with serve(tmp_path / "s", 0o600, lambda user: nullcontext({"tell": tell})):
        reader, writer = await asyncio.open_unix_connection(tmp_path / "s")
        writer.write(b'{"method": "tell"}\n')
        line = await reader.readline()
        writer.close()
    assert json.loads(line.decode("ascii")) == {"result": {"text": text}}


@pytest.mark.parametrize(
    ("params", "error"),
    [
        ({"cuont": 1}, "half: missing a required argument: 'count'"),
        ({"count": 1, "more": 1}, "half: got an unexpected keyword argument 'more'"),
        ({"count": "1"}, "count: Input should be a valid integer"),
        ({}, "count: Missing required argument"),
        ({"count": 0}, "half failed: ZeroDivisionError('division by zero')"),
    ],
)
async def test_a_call_that_fails_says_why(params, error):
    @checked
    async def half(count: int):
        return 1 / count

    assert await _answer({"half": half}, json.dumps({"method": "half", "params": params})) == {"error": error}
