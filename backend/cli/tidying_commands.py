"""The commands that remove, rename and annotate runs, and free disk space."""

import typer

app = typer.Typer()
