"""The commands that hand a run over."""

import typer

app = typer.Typer()
