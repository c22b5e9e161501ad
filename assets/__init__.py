"""Files that ship with Trainwright: presets, sample data, page templates and their static files."""

from pathlib import Path

ASSETS = Path(__file__).parent
