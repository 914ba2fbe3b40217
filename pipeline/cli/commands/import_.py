"""`ringway import`"""

import gc
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pipeline.model.errors import UserError

app = typer.Typer()

Table = StrEnum("Table", ["hr", "ir", "co", "di"])
Order = StrEnum("Order", ["ABCD", "CDAB", "BADC", "DCBA"])
Driver = StrEnum("Driver", ["modbus", "s7", "cip", "opcua"])
Scale = StrEnum("Scale", ["multiply", "divide", "exponent"])


@app.command("import")
def import_tags(
    files: Annotated[list[Path], typer.Argument(help="The export. A DB source may be followed by those of its types.")],
    db: Annotated[
        list[str] | None, typer.Option(metavar="N", help="The data block's number. For several: --db NAME=N for each.")
    ] = None,
    base: Annotated[int | None, typer.Option(min=0, max=1, help="Whether Modbus addresses count from 0 or 1.")] = None,
    table: Annotated[
        Table | None, typer.Option(case_sensitive=False, help="The Modbus table, where the map does not tell it.")
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="40001 is register 40001, not table 4, register 1.")] = False,
    order: Annotated[Order | None, typer.Option(case_sensitive=False, help="The byte order of Modbus values.")] = None,
    scale: Annotated[
        Scale | None, typer.Option(case_sensitive=False, help="What a register map's scale column does to raw values.")
    ] = None,
    unit: Annotated[str, typer.Option(help="Which unit id or service to take from a map that has several.")] = "",
    packed_strings: Annotated[
        bool | None,
        typer.Option(
            "--packed-strings/--padded-strings",
            help="Whether a Bool or Byte follows an S7 string of odd length at once, or after a filler byte.",
        ),
    ] = None,
    driver: Annotated[
        Driver | None, typer.Option(case_sensitive=False, help="What a KEPServerEX file's addresses are for.")
    ] = None,
    writable: Annotated[bool, typer.Option("--writable", help="Make writable what the export allows.")] = False,
    encoding: Annotated[str, typer.Option(help="Of a CSV or a source, such as cp1252.")] = "utf-8",
    tags_dir: Annotated[
        Path | None, typer.Option(help="For a KEPServerEX project: write a tag CSV for each device into this folder.")
    ] = None,
) -> None:
    """Print a tag CSV made from a vendor's export, or a config made from a KEPServerEX project.

    What was skipped or assumed goes to standard error.
    """
    from pipeline.config.summary import counted
    from pipeline.config.tag_csv import write_tag_csv
    from pipeline.formats.text import printable
    from pipeline.importers.collector import Options
    from pipeline.importers.convert import convert
    from pipeline.importers.plant_config import write_config
    from pipeline.model.settings import parse_encoding

    try:
        parse_encoding(encoding)
    except ValueError as error:
        raise UserError(f"--encoding: {error}") from None
    options = Options(
        blocks=dict(map(_block_number, db or [])),
        base=base,
        table=table or "",
        plain=plain,
        order=order or "",
        scale=scale or "",
        unit=unit,
        packed_strings=packed_strings,
        driver=driver or "",
        writable=writable,
        encoding=encoding,
    )
    gc.disable()  # all that is made stays until the command ends
    found = convert(files, options)
    plant = found.plant
    if plant and (base is not None or order or driver):
        raise UserError("a project holds each device's driver, addressing and order; leave those options out")
    if tags_dir and not plant:
        raise UserError("--tags-dir is for a KEPServerEX project; this export makes one tag CSV")
    sys.stderr.writelines(f"{line}\n" for line in (*found.skipped, *map(printable, found.notes)))
    if not (plant.devices if plant else found.tags):
        raise UserError(f"{files[0]}: no {'devices' if plant else 'tags'} were imported")
    with open(sys.stdout.fileno(), "w", encoding="utf-8", closefd=False) as out:  # whatever the locale
        if plant:
            write_config(plant, tags_dir, out)
            tags = sum(len(device.tags) for device in plant.devices.values())
            total = f"{counted(len(plant.devices), 'device')} with {counted(tags, 'tag')}"
        else:
            write_tag_csv(list(found.tags.values()), out)
            total = f"{counted(len(found.tags), 'tag')} for the {found.driver} driver"
    print(f"Imported {total}; skipped {len(found.skipped)}.", file=sys.stderr)


def _block_number(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    number = number.upper().removeprefix("DB")
    if not (number.isdecimal() and len(number) <= 5 and 1 <= int(number) <= 65535):
        raise UserError(f"--db {text}: a data block's number is from 1 to 65535, as in --db 7 or --db Motors=7")
    return name.strip('"'), int(number)
