"""A study's grid as steps. Each cell is one task, model and seed, and runs every method."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from secot.errors import UserError
from secot.evaluation.run import EvalSettings
from secot.files import Row
from secot.records.origin import Origin
from secot.records.rounds import BEST
from secot.self_training.settings import ANSWERING, RoundSettings
from secot.settings import merge, read_config, unknown_key
from secot.study import smoke
from secot.study.design import BASE, Design, Method, Sections, SelfTraining
from secot.study.steps import Schedule, Step, is_only_from_files
from secot.training.grpo import GrpoSettings

MAX_CELLS = 10_000


class _Model(NamedTuple):
    path: str
    needs: list[Step]
    """The step that makes it, if one does."""


def _recipe_and_changes(section: Row) -> tuple[Row, Row]:
    """The settings in the file that `config` names, and the section's others."""
    changes = dict(section)
    recipe = read_config(str(changes.pop("config"))) if "config" in changes else {}
    return {k: v for k, v in recipe.items() if k not in ("output_dir", "dataset_name")}, changes


@dataclass(frozen=True)
class _Cell:
    """One task, model and seed."""

    schedule: Schedule
    task: str
    model: str
    seed: int

    def label(self, method: str) -> str:
        return f"{self.model} {method}" if len(self.schedule.design.models) > 1 else method

    def name(self, method: str, *more: str) -> list[str]:
        design = self.schedule.design
        task = [self.task] if len(design.tasks) > 1 else []
        seed = [f"seed{self.seed}"] if len(design.seeds) > 1 else []
        return [*task, self.label(method), *more, *seed]

    def values(self, kind: str, method: Method, test: Row | None = None) -> Row:
        values = merge(self._merged(kind, method), test or {})
        return self._finished(kind, method, values, getattr(method, kind) or {})

    def _finished(self, kind: str, method: Method, values: Row, own: Row) -> Row:
        """What several methods share need not suit each of them. A method's `own` settings must."""
        if self.schedule.design.smoke:
            values, own = smoke.capped(kind, values, self._grpo_problems(method)), {}
        shared = values.keys() - own.keys()
        return values | {"allow_unused": sorted({*shared, *values.get("allow_unused", [])})}

    def _grpo_problems(self, method: Method) -> int | None:
        """How many problems one batch of the method's rollouts takes."""
        if method.grpo is None:
            return None
        paths = {"model_name_or_path": "", "output_dir": ""}
        settings = GrpoSettings.of(self._merged("grpo", method) | paths, "grpo")
        processes = self.schedule.design.resources("grpo", True).processes
        batches, value = settings.batches(processes), settings.trainer_value
        micro_batches = value("steps_per_generation") or batches.accumulation
        rollouts = value("generation_batch_size") or batches.per_device * processes * micro_batches
        return math.ceil(rollouts / value("num_generations"))

    def _merged(self, kind: str, method: Method) -> Row:
        design = self.schedule.design
        task = design.tasks[self.task]
        recipe, values = _recipe_and_changes(self._sections(kind, method))
        origin = self._origin(method)
        shared: Row = {"task": task.task or self.task, "seed": self.seed}
        if kind != "sft":
            shared["task_options"] = origin.task_options
        return merge(recipe, shared, values)

    def _origin(self, method: Method, depth: int = 0) -> Origin:
        """A method changes the options of the one that it starts from, as a command would."""
        design = self.schedule.design
        task, earlier = design.tasks[self.task], design.methods.get(method.start or "")
        origin = Origin(task=task.task or self.task, task_options=task.task_options)
        if earlier and depth < len(design.methods):  # `checkpoint` refuses a circle.
            origin = self._origin(earlier, depth + 1)
        origin = origin.with_options(method.task_options)
        if not method.has_sft:
            return origin
        # A `data` section has the last word on what the model learns.
        learned = self._sections("data", method).get("task_options") or {}
        return origin.with_options({k: v for k, v in learned.items() if k in origin.task_options})

    def _sections(self, kind: str, method: Method) -> Row:
        design = self.schedule.design
        layers: list[Sections] = [
            design,
            design.tasks[self.task],
            design.models[self.model],
            method,
        ]
        return merge(*(getattr(layer, kind) or {} for layer in layers))

    def base(self, method: Method) -> str:
        path = self.schedule.design.models[self.model].path
        if path := path or self.values("sft", method).get("model_name_or_path"):
            return str(path)
        raise UserError(f"the study names no model: give models.{self.model}.path")

    def checkpoint(self, name: str, trail: Sequence[str] = ()) -> _Model:
        """The model that a method ends with."""
        model = self._before_self_training(name, trail)
        is_self_trained = self.schedule.design.methods[name].self_training is not None
        return self._self_train(name, model)[-1] if is_self_trained else model

    def _before_self_training(self, name: str, trail: Sequence[str] = ()) -> _Model:
        schedule, methods = self.schedule, self.schedule.design.methods
        if name not in methods or name in trail:
            problem = "leads in a circle" if name in trail else "is not a method"
            raise UserError(f"methods.{trail[-1]}.from: {name!r} {problem}")
        method = methods[name]
        model, needs = self.base(method), list[Step]()
        if method.start not in (None, BASE):
            model, needs = self.checkpoint(str(method.start), [*trail, name])
        if method.has_sft:
            data = self._data(name, trail)
            paths = {"model_name_or_path": model, "dataset_name": str(data.folder)}
            goes_on = method.grpo is not None or method.self_training is not None
            link = self.name(name, "sft") if goes_on else self.name(name)
            needs = [schedule.add("sft", link, self.values("sft", method) | paths, [*needs, data])]
            model = str(needs[0].folder)
        paths = {"model_name_or_path": model}
        if method.probe is not None:
            values = self.values("probe", method) | {"model": model}
            probe = schedule.add("probe", self.name(name), values, needs)
            if all(step is not probe for _, step in schedule.results):
                schedule.results.append((self.label(name), probe))
            if method.grpo is not None:
                paths, needs = paths | {"plan": str(probe.folder)}, [*needs, probe]
        if method.grpo is not None:
            link = self.name(name) if method.self_training is None else self.name(name, "grpo")
            needs = [schedule.add("grpo", link, self.values("grpo", method) | paths, needs)]
            model = str(needs[0].folder)
        return _Model(model, needs)

    def _self_train(self, name: str, start: _Model) -> list[_Model]:
        """The model of each round from 0 on, and then the best of them.

        Every round that may be needed is a step. Those after the one that stops are skipped.
        """
        schedule, method = self.schedule, self.schedule.design.methods[name]
        rounds, sampling, training = self._self_training_values(name, method)
        models, earlier = [start], list[Step]()

        def add_round(words: Sequence[str], last: bool) -> Step:
            paths = {"model": models[-1].path, "earlier": [str(step.folder) for step in earlier]}
            part_of = earlier[-1] if earlier and not last else None
            values = sampling | paths | {"last": last}
            return schedule.add("round", words, values, models[-1].needs, part_of)

        for number in range(1, rounds + 1):
            words = self.name(name, f"round{number}")
            earlier.append(sampled := add_round(words, last=False))
            paths = {"model_name_or_path": models[-1].path, "dataset_name": str(sampled.folder)}
            needs = [*models[-1].needs, sampled]
            trained = schedule.add("sft", words, training | paths, needs, part_of=sampled)
            models.append(_Model(str(trained.folder), [trained]))
        choice = add_round(self.name(name), last=True)
        schedule.links[schedule.link_for("sft", self.name(name))] = choice
        schedule.results.append((self.label(name), choice))
        return [*models, _Model(str(choice.folder / BEST), [choice])]

    def _self_training_values(self, name: str, method: Method) -> tuple[int, Row, Row]:
        """The number of rounds, and the settings of `secot round` and `secot sft` for each."""
        where = f"methods.{name}.self_training"
        sampling = self._merged("self_training", method)
        if given := sampling.keys() & {"model", "earlier", "last"}:
            raise UserError(f"{where}: the study decides {min(given)}; leave it out")
        if "task_options" in self._sections("self_training", method):
            raise UserError(
                f"{where}: task_options would change the tests too; use problem_options"
            )
        known = [*SelfTraining.model_fields, *RoundSettings.model_fields]
        if unknown := sampling.keys() - known:
            raise UserError(f"{where}: {unknown_key(str(min(unknown, key=str)), known)}")
        own = {key: sampling.pop(key) for key in SelfTraining.model_fields if key in sampling}
        plan = SelfTraining.of(own, where)

        evaluation = self._merged("eval", method)
        sampling = merge({key: evaluation[key] for key in ANSWERING if key in evaluation}, sampling)
        if sampling.get("server") or sampling.get("engine") in ("server", "chat"):
            raise UserError(f"{where}: a server holds one model, and each round makes a new one")
        tests = self.schedule.design.tasks[self.task].tests or {"": {}}
        answered = [merge(evaluation, test) for test in tests.values()]
        files = [test.get("problems") for test in answered]
        held_out = [*sampling.get("held_out", []), *filter(None, files)]
        sampling["held_out"] = list(dict.fromkeys(held_out))
        if sampling.get("problems"):
            sampling.setdefault("hold_out_test_split", not all(map(is_only_from_files, answered)))
        sampling = self._finished("round", method, sampling, method.self_training or {})

        if "candidates" in plan.sft:
            raise UserError(f"{where}.sft: candidates has no effect, as the next round validates")
        # A sample can be longer than SFT takes. It is counted, and must not end the study.
        for_rounds = {"candidates": 1, "too_long": "drop"}
        recipe, changes = _recipe_and_changes(plan.sft)
        training = merge(self._merged("sft", method), recipe, for_rounds, changes)
        training = self._finished("sft", method, training, plan.sft)
        return (1 if self.schedule.design.smoke else plan.rounds), sampling, training

    def _data(self, name: str, trail: Sequence[str]) -> Step:
        """A `proposer` that names a method stands for that method's checkpoint."""
        methods = self.schedule.design.methods
        values, needs = self.values("data", methods[name]), list[Step]()
        proposer = str(values.get("proposer") or "")
        if proposer in (*trail, name):
            raise UserError(f"methods.{name}.data.proposer: {proposer!r} leads in a circle")
        if proposer in methods:
            values["proposer"], needs = self.checkpoint(proposer, [*trail, name])
        return self.schedule.add("data", self.name(name), values, needs)

    def evaluations(self, name: str, method: Method) -> Iterator[tuple[str, Step]]:
        model, needs = self.checkpoint(name)
        tests = self.schedule.design.tasks[self.task].tests or {"": {}}
        if method.self_training is not None:
            if method.at_steps:
                raise UserError(f"methods.{name}: at_steps cannot go with self_training")
            if method.evaluate:
                yield from self._each_round(name, method, next(iter(tests.values())))
        at_steps = (
            [smoke.STEPS] if method.at_steps and self.schedule.design.smoke else method.at_steps
        )
        for (test, own), step in product(tests.items(), [0, *at_steps] if method.evaluate else []):
            values = self.values("eval", method, own)
            values["model"] = f"{model}/steps/{step}" if step else model
            if not needs and not EvalSettings.of({**values, "out": ""}, name).is_random:
                values["seed"] = self.schedule.design.seeds[0]  # Every seed would give the same.
            snapshot = [f"step{step}"] if step else []
            if test == next(iter(tests)):  # So that adding tests to a study keeps its links.
                self.schedule.add("eval", self.name(name, *snapshot), values, needs)
            link = self.name(name, *filter(None, [test]), *snapshot)
            yield self.label(name), self.schedule.add("eval", link, values, needs)

    def _each_round(self, name: str, method: Method, test: Row) -> Iterator[tuple[str, Step]]:
        """The start and each round's model answer the first test."""
        *models, _ = self._self_train(name, self._before_self_training(name))
        for number, (model, needs) in enumerate(models):
            values = self.values("eval", method, test) | {"model": model}
            words, part_of = self.name(name, f"round{number}"), needs[0].part_of if number else None
            yield self.label(name), self.schedule.add("eval", words, values, needs, part_of)


def schedule_study(design: Design, out: Path) -> Schedule:
    axes = (design.tasks, design.models, design.seeds, design.methods)
    if len(axes[0]) * len(axes[1]) * len(axes[2]) * len(axes[3]) > MAX_CELLS:
        raise UserError(f"a study may have at most {MAX_CELLS:,} cells")
    if len(set(design.seeds)) < len(design.seeds):
        raise UserError("seeds: a seed stands twice")
    schedule = Schedule(design, out.resolve())
    for task, model, seed, name in product(*axes):
        method = design.methods[name]
        if unknown := set(method.tasks or ()) - design.tasks.keys():
            raise UserError(f"methods.{name}.tasks: the study has no task {min(unknown)!r}")
        if method.tasks is None or task in method.tasks:
            schedule.results += _Cell(schedule, task, model, seed).evaluations(name, method)
    schedule.results = list(dict.fromkeys(schedule.results))
    if not (schedule.out / "steps").exists():  # A study that has begun must be able to go on.
        _refuse_settings_that_no_step_uses(schedule)
    if schedule.results:
        labels, steps = zip(*schedule.results, strict=True)
        report = {
            "title": design.title,
            "inputs": [str(step.folder) for step in steps],
            "labels": list(labels),
            "task": sorted({step.values["task"] for step in steps}),
        }
        schedule.add("report", [], report, steps)
    return schedule


def _refuse_settings_that_no_step_uses(schedule: Schedule) -> None:
    """A shared setting need not suit every method, but it must suit one."""
    design = schedule.design
    layers = [] if design.smoke else [design, *design.tasks.values(), *design.models.values()]
    for kind in Sections.model_fields:
        sections = [getattr(layer, kind) or {} for layer in layers]
        excused = {key for section in sections for key in section.get("allow_unused", [])}
        command = "round" if kind == "self_training" else kind
        steps = [step.settings() for step in schedule.steps.values() if step.kind == command]
        for key in {key for section in sections for key in section} - excused if steps else ():
            if all(key in settings.unused() for settings in steps):
                given = steps[0].model_copy(update={"allow_unused": []})
                try:
                    given.refuse_given(key, steps[0].unused()[key])
                except UserError as error:
                    raise UserError(f"{kind}.{error}") from None
