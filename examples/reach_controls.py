"""Does I_eff predict reach only because a hit has to repeat the guidance?

    python examples/reach_controls.py runs/probe

A rollout writes the missing guidance, token for token, with probability exp(-I_eff). Where that is
the only way to hit, I_eff predicts hits by definition. This prints the number of hits that are
such copies in expectation, and repeats the comparison of predictors in ways that favour I_eff less.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from secot.reach.fit import I_EFF, fit, points
from secot.records.probe import ProbedProblem, Stage, read_probed

RARE_COPIES = 0.01


def copies_are_rare(problem: ProbedProblem, stage: Stage) -> bool:
    return math.exp(-sum(problem.surprisal.i_eff_steps[stage.guidance_steps :])) < RARE_COPIES


def variants(probed: Sequence[ProbedProblem]) -> Iterator[tuple[str, list[ProbedProblem]]]:
    yield "every stage", list(probed)
    yield "unguided rollouts only", [p.but(stages=p.stages[:1]) for p in probed]
    yield (
        f"stages where copies are under {RARE_COPIES:.0%} of rollouts",
        [p.but(stages=[s for s in p.stages if copies_are_rare(p, s)]) for p in probed],
    )
    yield (
        "right answers in place of hits",
        [p.but(stages=[s.but(hit=s.solved) for s in p.stages]) for p in probed],
    )


def print_controls(folder: Path) -> None:
    for title, probed in variants(list(read_probed(folder))):
        stages = points(probed)
        rollouts = next((s.hit.count for p in probed for s in p.stages), 0)
        hits = rollouts * sum(stage.hit_share for stage in stages)
        copies = rollouts * sum(math.exp(-stage.i_eff) for stage in stages)
        print(f"{title}: {hits:.0f} of {rollouts * len(stages)}, with {copies:.1f} copies expected")
        found = fit(probed, threshold=0.05)
        for name, predictor in found.predictors.items() if found else ():
            low, high = predictor.over_i_eff
            excess = "" if name == I_EFF else f"; minus I_eff's, {low:+.3f} to {high:+.3f}"
            print(f"  {predictor.held_out_loss:.3f} from {name}{excess}")


if __name__ == "__main__":
    print_controls(Path(sys.argv[1]))
