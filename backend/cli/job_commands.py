"""The commands that list and steer jobs."""

import typer

app = typer.Typer()
