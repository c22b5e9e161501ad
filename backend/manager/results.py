"""The types that `Workspace` takes and returns, for the console, which may not import the modules that make them."""

from trainwright.backend.checkpoints.archive import Archive as Archive
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT as DEFAULT_FORMAT
from trainwright.backend.checkpoints.playground_messages import Update as Update
from trainwright.backend.checkpoints.verify.verdict import Verdict as Verdict
from trainwright.backend.importers import Imported as Imported
from trainwright.backend.manager.actions.lookup import Step as Step
from trainwright.backend.manager.jobs.export import ExportReport as ExportReport
from trainwright.backend.manager.jobs.folder import JobInfo as JobInfo
from trainwright.backend.manager.jobs.playground import MOST_TOKENS as MOST_TOKENS
from trainwright.backend.manager.jobs.starting_point import StartingPoint as StartingPoint
from trainwright.backend.manager.kept_exports import KeptExport as KeptExport
from trainwright.backend.manager.run_config import RepeatConfig as RepeatConfig
from trainwright.backend.manager.run_info import RunDetails as RunDetails
from trainwright.backend.manager.tidying.cleaning import GROUPS as GROUPS
from trainwright.backend.manager.tidying.cleaning import CleanItem as CleanItem
from trainwright.backend.manager.tidying.cleaning import CleanReport as CleanReport
from trainwright.backend.manager.tidying.cleaning import GroupName as GroupName
from trainwright.backend.manager.tidying.removal import Removal as Removal
from trainwright.backend.manager.tidying.usage import Usage as Usage
from trainwright.backend.preflight.check import CheckReport as CheckReport
from trainwright.backend.preflight.check import Plan as Plan
from trainwright.backend.preflight.survey import DataReport as DataReport
from trainwright.backend.store.queries import CheckpointQuery as CheckpointQuery
from trainwright.backend.telemetry.readings import TelemetrySample as TelemetrySample
