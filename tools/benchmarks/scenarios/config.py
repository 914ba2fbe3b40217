"""How long large configs take to load, and large exports to import."""

import subprocess
import sys
import time
from collections.abc import Iterator

import openpyxl

from pipeline.config.load import load_plan
from tools.benchmarks.harness import Bench, Row

_PER_DEVICE = 10_000


def run(bench: Bench) -> Iterator[Row]:
    for count, target in ((bench.size(50_000, 100), 2), (bench.size(500_000, 200), 20)):
        for inline in (False, True):
            measure = f"Load {count:,} tags from {'YAML' if inline else 'CSV'}"
            yield Row(measure, "s", _load_seconds(bench, count, inline), target=target)
    count = bench.size(100_000, 100)
    for kind, arguments in _exports(bench, count):
        started = time.perf_counter()
        command = [sys.executable, "-m", "pipeline.cli", "import", *map(str, arguments)]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.count(b"\n")
        assert lines == count + 1
        yield Row(f"Import {count:,} tags from {kind}", "s", time.perf_counter() - started, target=5)


def _load_seconds(bench: Bench, count: int, inline: bool) -> float:
    directory, lines = bench.directory(), ["devices:"]
    for first in range(0, count, _PER_DEVICE):
        # One address differs, since lists that are alike need only be read once.
        rows = [_PER_DEVICE + first // _PER_DEVICE, *range(1, min(_PER_DEVICE, count - first))]
        lines.append(f"  d{first}:\n    driver: modbus\n    host: 127.0.0.1")
        if inline:
            lines += ["    tags:", *(f"      t{row}: {{address: hr{2 * row}, type: float32, unit: V}}" for row in rows)]
        else:
            lines.append(f"    tags_file: {first}.csv")
            cells = "".join(f"t{row},hr{2 * row},float32,V\n" for row in rows)
            (directory / f"{first}.csv").write_text(f"name,address,type,unit\n{cells}")
    (directory / "big.yaml").write_text("\n".join(lines))
    started = time.perf_counter()
    plan = load_plan(directory / "big.yaml")
    seconds = time.perf_counter() - started
    assert sum(len(device.tags) for device in plan.devices.values()) == count
    return seconds


def _exports(bench: Bench, count: int) -> Iterator[tuple[str, list[object]]]:
    path, rows = bench.directory() / "export", range(count)
    data = '<Data Format="Decorated"><DataValue DataType="REAL" Value="0.0"/></Data>'
    tags = "\n".join(f'<Tag Name="T{row}" TagType="Base" DataType="REAL">{data}</Tag>' for row in rows)
    path.write_text(f"<RSLogix5000Content><Controller><Tags>{tags}</Tags></Controller></RSLogix5000Content>")
    yield "an L5X file", [path]
    fields = "".join(f"  T{row} : Real;   // value {row}\n" for row in rows)
    path.write_text(f'DATA_BLOCK "Big"\nSTRUCT\n{fields}END_STRUCT;\nBEGIN\nEND_DATA_BLOCK\n')
    yield "a DB source", [path, "--db", 7]
    cells = "".join(f'"T{row}","{400001 + row % 60_000}",Word,1,RO,100\n' for row in rows)
    path.write_text(f"Tag Name,Address,Data Type,Respect Data Type,Client Access,Scan Rate\n{cells}")
    yield "a KEPServerEX CSV", [path]
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["Name", "Address", "Type"])
    for row in rows:
        sheet.append([f"T{row}", 400001 + row % 60_000, "U16"])
    book.save(path)
    yield "an XLSX register map", [path]
