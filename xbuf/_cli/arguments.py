"""The arguments that several commands share."""

from typing import Annotated, TypeAlias

import typer

Source: TypeAlias = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A file, a folder, an index, hf://owner/name[/path] or a URL.")
]
Dtype: TypeAlias = Annotated[
    str | None,
    typer.Option("--dtype", metavar="DTYPE", help="Convert floats of 16 bits or more, such as to bfloat16."),
]
