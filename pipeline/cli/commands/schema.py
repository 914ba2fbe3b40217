"""`ringway schema`"""

import typer

app = typer.Typer()


@app.command("schema")
def schema() -> None:
    """Print the config's JSON Schema, which gives editors completion."""
    from pydantic_core import to_json

    from pipeline.config.schema import config_schema

    print(to_json(config_schema(), indent=2, ensure_ascii=True).decode())
