"""Printing a command's result: a table for people, or one JSON object for scripts."""

import json
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, default=str))
        return
    width = max(map(len, result))
    for key, value in result.items():
        print(f"{key:<{width}}  {f'{value:.4g}' if isinstance(value, float) else value}")
