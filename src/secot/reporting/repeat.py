"""The part "How to repeat and cite it"."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from secot.records.checkpoint import Training
from secot.records.run_record import RunRecord
from secot.reporting.blocks import Block, Code, Note, Notes, Part
from secot.reporting.commands import command_line, commands_behind, study_file
from secot.reporting.comparison import Comparison
from secot.reporting.methods import model_name
from secot.reporting.results import Method
from secot.reporting.tables import Cell, Table

_TITLE = "How to repeat and cite it"
_SES = "Systematic Exploration Supervision Enables Scaling Beyond Training Complexity"
_REACH = "Conditions for Unguided Reachability of Guidance-Like Computations in Language Models"


def repeat_part(comparison: Comparison) -> Part:
    methods = comparison.methods
    folders = [result.folder for method in methods for result in method.results]
    lines = [
        "\n".join([f"# {' '.join(method.label.split())}", *commands_behind(result)])
        for method in methods
        for result in method.results
    ]
    note = (
        "Only settings that differ from the defaults are given. Of training, only the last stage."
    )
    commands = Code("The commands", "\n\n".join(lines), note, "commands.sh")
    tables: list[Block] = [_models(methods), *_training(methods)]
    study, cite = _study(folders), _citation(folders, _SES)
    if study:
        return Part(_TITLE, [*tables, study, cite], [commands], "Each step's command")
    return Part(_TITLE, [*tables, commands, cite])


def probe_part(folder: Path) -> Part:
    command = Code("The command", command_line("probe", RunRecord.read(folder).settings))
    return Part(_TITLE, [_study([folder]) or command, _citation([folder], _REACH)])


def _study(folders: Sequence[Path]) -> Code | None:
    designs = {study_file(folder) for folder in folders}
    if len(designs) > 1 or not (design := designs.pop()):
        return None
    note = "Download this file, and run: secot study study.yaml"
    return Code("The study", design, note, "study.yaml")


def _models(methods: Sequence[Method]) -> Table:
    def row(method: Method) -> list[Cell]:
        procedure = method.summary.procedure
        seconds = [result.summary.cost.seconds for result in method.results]
        known = [each * len(method.samples) for each in seconds if each is not None]
        return [
            method.label,
            model_name(method),
            procedure.training.course.parameters if procedure.training else None,
            procedure.decoding.engine if procedure.decoding else None,
            procedure.decoding.temperature if procedure.decoding else None,
            round(fmean(known) / 60, 2) if known else None,
        ]

    columns = ["method", "model", "parameters", "engine", "temperature", "minutes to evaluate"]
    return Table("models", "Models", columns, list(map(row, methods)), missing="unknown")


def _learning_rate(training: Training | None) -> float | None:
    value = training.settings.get("learning_rate") if training else None
    return None if value is None else float(value)


def _training(methods: Sequence[Method]) -> Iterator[Table]:
    rows: list[list[Cell]] = []
    for method in methods:
        checkpoint, training = (
            method.summary.procedure.checkpoint,
            method.summary.procedure.training,
        )
        if checkpoint is None:
            continue
        course = training.course if training else None
        rows.append(
            [
                method.label,
                training.command.upper() if training else None,
                checkpoint.examples,
                checkpoint.tokens,
                course.steps if course else None,
                checkpoint.step,
                course.examples_per_step if course else None,
                _learning_rate(training),
                round(course.seconds / 60, 2) if course and course.seconds is not None else None,
            ]
        )
    if rows:
        columns = ["method", "stage", "examples", "tokens", "steps", "step tested"]
        columns += ["examples per step", "learning rate", "minutes"]
        note = "The last stage of training, for the first seed."
        yield Table("training", "Data and training", columns, rows, note, "unknown")


def _citation(folders: Sequence[Path], paper: str) -> Notes:
    versions: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        for name, version in RunRecord.read(folder).versions.items():
            versions[name].add(version)
    software = ", ".join(f"{name} {' or '.join(sorted(each))}" for name, each in versions.items())
    notes = [Note("The method", f"“{paper}”"), Note("The software", software or "unknown")]
    return Notes("What to cite", notes)
