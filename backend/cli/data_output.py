"""How `trainwright data` prints."""

from rich.text import Text

from trainwright.backend.cli.output import console, inert, print_problems, print_table, say
from trainwright.backend.data.tokenize.previews import Preview
from trainwright.backend.preflight.survey import DataReport
from trainwright.backend.store.records import is_mixture
from trainwright.backend.units import counted

_BAR_WIDTH = 40
_LABELS_SHOWN = 4


def print_data(report: DataReport) -> None:
    noun = "line" if report.counts_lines else "row"
    amount = ("" if report.exact else "about ") + counted(report.rows, noun) + " of one text" * report.counts_lines
    others = f"; also fits {', '.join(report.other_tasks)}" if report.other_tasks else ""
    unused = f"; not used: {', '.join(report.unused_fields)}" if report.unused_fields else ""
    cut_images, are_prompts = report.rows_with_cut_images, report.are_prompts
    lack = "too long a prompt" if are_prompts else "no trained tokens"
    facts = [
        ("Size", amount),
        ("Format", f"{report.shape}, for {report.task}{others}"),
        ("Column mapping", ", ".join(f"{role} = {name}" for role, name in report.columns.items()) + unused),
        *([("Examined", f"the first {counted(report.rows_examined, noun)}; --all reads the rest")] * report.partial),
        *(
            ("" if number else "Each epoch", source.describe(estimated=report.partial))
            for number, source in enumerate(report.sources if is_mixture(report.sources) else ())
        ),
        ("Duplicates", f"{report.duplicates:,}"),
        *([("With images", f"{report.rows_with_images:,}")] * bool(report.rows_with_images)),
        ("Dropped", f"{report.rows_dropped - cut_images:,} with {lack}"),
        *([("", f"{cut_images:,} with an image past the maximum length")] * bool(cut_images)),
        *(
            [("Truncated", f"{report.rows_cut - cut_images:,}, at {report.max_length:,} tokens")]
            if report.max_length and not are_prompts
            else []
        ),
        *([("Labels", _balance(report.labels))] if report.labels else []),
        *(
            [("", f"several in {counted(report.rows_with_several_labels, 'row')}")]
            * bool(report.rows_with_several_labels)
        ),
        *([("Scores", "from {0:g} to {2:g}, with a mean of {1:g}".format(*report.scores))] if report.scores else []),
    ]
    print_table(("", ""), facts)
    print()
    tallest = max(each.rows for each in report.histogram)
    bars = [
        (f"≤ {each.up_to:,}", f"{each.rows:,}", "█" * -(-_BAR_WIDTH * each.rows // tallest) + "  truncated" * each.cut)
        for each in report.histogram
    ]
    print_table((f"{report.unit.capitalize()}s", "Rows", ""), bars)
    for preview in report.preview:
        print_preview(preview, report.unit, is_prompt=are_prompts)
    if not report.max_length:
        say("\nAdd --model to use that model's tokenizer and chat template.", "dim")
    print_problems("warning", report.warnings)


def _balance(labels: dict[str, int]) -> str:
    entries = [f"{label} {count:,}" for label, count in labels.items()]
    if len(entries) > 2 * _LABELS_SHOWN:
        entries[_LABELS_SHOWN:-_LABELS_SHOWN] = ["…"]
    return f"{len(labels):,}: {', '.join(entries)}"


def print_preview(preview: Preview, unit: str, remark: str = "", is_prompt: bool = False) -> None:
    learned = f"{preview.learned:,} trained of " if preview.learned else ""
    label = None if is_prompt else preview.label
    facts = [preview.part, label and f"label {label}", learned + counted(preview.length, unit)]
    say(f"\n{preview.place}: {', '.join(filter(None, [*facts, 'truncated' * preview.cut, remark]))}", "bold")
    screen = console()
    # Where there is no colour, brackets show the loss mask.
    marks = "{}" if screen.color_system else "⟦{}⟧"
    pieces = [
        (marks.format(inert(f"{each.text} → {each.tag}" if each.tag else each.text)), "green")
        if each.learned
        else (inert(each.text), "cyan" if each.image else "")
        for each in preview.pieces
    ]
    screen.print(Text.assemble(*pieces), soft_wrap=True)
    if is_prompt and preview.label:
        say(f"Reference answer: {preview.label}", "green")
