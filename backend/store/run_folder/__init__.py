"""A run's folder, and finding those of a workspace."""

from trainwright.backend.store.run_folder.finding import is_run, run_folders, run_stamps
from trainwright.backend.store.run_folder.folder import MOST_NAME_LENGTH, MOST_NOTE_LENGTH, RunFolder
from trainwright.backend.store.run_folder.held import HeldRun

__all__ = ["MOST_NAME_LENGTH", "MOST_NOTE_LENGTH", "HeldRun", "RunFolder", "is_run", "run_folders", "run_stamps"]
