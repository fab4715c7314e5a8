"""The `secot` command. Each subcommand parses its settings and calls one function."""

import errno
import gc
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from secot import __version__
from secot.errors import Interrupted, UserError, printable


class Command(NamedTuple):
    summary: str
    module: str
    settings: str
    function: str
    display: str | None = None
    """The function that prints the result."""


COMMANDS = {
    "demo": Command("the Gridworld study in miniature", "study.run", "DemoSettings", "run_demo"),
    "data": Command("build traces", "data.build", "DataSettings", "build_data", "print_card"),
    "show": Command("draw a sample and its mistake", "reporting.show", "ShowSettings", "show"),
    "solve": Command(
        "answer one problem, and draw it", "reporting.solve", "SolveSettings", "solve"
    ),
    "check": Command(
        "what a run would do and cost", "training.check", "CheckSettings", "check", "print_check"
    ),
    "sft": Command("fine-tune on traces", "training.sft", "SftSettings", "train_sft"),
    "grpo": Command("train with GRPO and guidance", "training.grpo", "GrpoSettings", "train_grpo"),
    "eval": Command(
        "evaluate a model", "evaluation.run", "EvalSettings", "evaluate", "print_summary"
    ),
    "score": Command(
        "grade saved answers", "evaluation.score", "ScoreSettings", "score", "print_summary"
    ),
    "probe": Command(
        "I_eff and reach of a model", "reach.probe", "ProbeSettings", "probe", "print_probe"
    ),
    "round": Command(
        "one round of self-training",
        "self_training.round",
        "RoundSettings",
        "run_round",
        "print_round",
    ),
    "mdp": Command("reach in the toy MDP, exactly", "reporting.mdp", "MdpSettings", "run_mdp"),
    "study": Command("many runs and their report", "study.run", "StudySettings", "run_study"),
    "report": Command(
        "a page, figures and tables", "reporting.page", "ReportSettings", "report", "print_findings"
    ),
    "bench": Command("our speed beside a peer's", "bench.run", "BenchSettings", "bench"),
}
REQUEUE_STATUS = 75


def usage() -> str:
    lines = (f"  {name:8}{command.summary}" for name, command in COMMANDS.items())
    return "\n".join(["usage: secot COMMAND [--help] ...", "", *lines])


def run(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else usage())
        return
    if name not in COMMANDS:
        raise UserError(f"unknown command {name!r}; use one of {', '.join(COMMANDS)}")
    from secot.flags import parse_arguments

    command = COMMANDS[name]
    module = pkgutil.resolve_name(f"secot.{command.module}")
    settings = parse_arguments(getattr(module, command.settings), rest, f"secot {name}")
    result = getattr(module, command.function)(settings)
    if command.display:
        getattr(module, command.display)(result)


def main(command: str | None = None) -> None:
    """Run the command line. A launch script names its `command`."""
    gc.set_threshold(50_000)  # The default spends a tenth of a long import or build on collecting.
    try:
        run([command, *sys.argv[1:]] if command else sys.argv[1:])
    except UserError as error:
        _fail(str(error), 2)
    except Interrupted as error:
        _fail(str(error), REQUEUE_STATUS)
    except KeyboardInterrupt:
        _fail("interrupted; the same command resumes", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if _disk_is_full(error):
            _fail("the disk is full; free some space, and the same command resumes", 2)
        if isinstance(error, OSError) and error.filename:
            _fail(f"{error.filename}: {error.strerror}", 2)
        raise


def _disk_is_full(error: BaseException | None) -> bool:
    # safetensors and torch report the system's error as text, inside errors of their own.
    texts = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    texts += ["PytorchStreamWriter failed writing", "unexpected pos"]
    return error is not None and (
        any(text in str(error) for text in texts) or _disk_is_full(error.__context__)
    )


def _fail(message: str, status: int) -> NoReturn:
    print(f"secot: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    sys.exit(status)
