import asyncio
import json
from contextlib import nullcontext

import pytest

from pipeline.observe.server import serve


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
