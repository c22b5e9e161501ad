"""Reading data files in tests, with no tokenizer."""

from trainwright.backend.data.formats import read_rows
from trainwright.backend.data.reading import BadRows, Reading
from trainwright.backend.data.rows import Source
from trainwright.backend.data.tokenize.encoding import Rendered


def rows_of(file):
    with Source(file) as source:
        return list(read_rows(source))


def values_of(file):
    return [row.value for row in rows_of(file)]


def examples_of(file, task=None, **columns):
    """Raises DataError for a bad row, and for a choice that the user must make."""
    with Reading(file) as reading:
        layout, bad = reading.layout(task, columns), BadRows()
        if layout.question:
            raise layout.question
        examples = [each.example for _, each in reading.examples(layout, lambda read: Rendered(read, []), bad) if each]
    if bad.count:
        raise bad.as_error(skippable=False)
    return examples


def said(chat):
    return [(message["role"], message["content"]) for message in chat.messages]


def learned_text(plan, row=0):
    return [text for text, learned in plan.encoder.pieces(plan.data.train[row]) if learned]


def warnings_of(report):
    return "\n".join(map(str, report.warnings))
