"""Reading and deleting the evaluations that are kept."""

import builtins
from collections.abc import Iterator

from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.evaluation.kept import all_reports, find_evaluation, reports_of_run
from trainwright.backend.manager.evaluation.rows import EvaluationFilter, EvaluationOrder, EvaluationRows, find_rows
from trainwright.backend.manager.evaluation.spreadsheet import csv_of
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.evaluations import EvaluationReport
from trainwright.backend.store.work_dir import is_read_only


class EvaluationActions(RunLookup):
    """An `evaluation` argument is its id, which is that of the job that made it, or a unique start or end of that."""

    def evaluations(self, run: str | None = None) -> builtins.list[EvaluationReport]:
        """All that are kept, or those of one run's checkpoints, newest first."""
        return all_reports(self.runs_dir) if run is None else reports_of_run(self.runs_dir, self._folder(run))

    def evaluation(self, evaluation: str) -> EvaluationReport:
        """The report of a kept evaluation."""
        return find_evaluation(self.runs_dir, evaluation).report()

    def evaluation_rows(
        self,
        evaluation: str,
        file: int = 0,
        *,
        search: str = "",
        metric: str | None = None,
        order: EvaluationOrder = "worst",
        only: EvaluationFilter = "all",
        offset: int = 0,
        limit: int | None = 50,
    ) -> EvaluationRows:
        """Both models' answers and scores for the rows of one file, which is an index into the report's `files`.

        The worst regressions come first, by `metric` or else the one that decided the verdict. `search` is a phrase
        to find in a row's texts, in any case. `only` keeps the rows that got `worse` or `better`, had an answer
        `cut_off`, or were `seen` or `unseen` in training.
        """
        return find_rows(find_evaluation(self.runs_dir, evaluation), file, search, metric, order, only, offset, limit)

    def evaluation_csv(self, evaluation: str, file: int | None = None) -> Iterator[bytes]:
        """Every row's answers and scores, of all files or of one, as the pieces of a CSV file."""
        return csv_of(find_evaluation(self.runs_dir, evaluation), file)

    def delete_evaluation(self, evaluation: str) -> None:
        """Delete its report and its rows. Later downloads and exports no longer carry its scores."""
        folder = find_evaluation(self.runs_dir, evaluation, whole=True).folder.path
        if is_read_only(folder.parent):  # One that was made in a read-only workspace lies elsewhere, and can go.
            self._require_writable()
            raise refusal(evaluation, f"is in a folder that is read-only. Make {folder.parent} writable.")
        remove_folder(folder)
