"""`secot grpo`: GRPO (Shao et al. 2024), with the task's checker as the reward.

A rollout earns 1 if `secot eval` would grade it correct, and else 0. We depart from plain GRPO in
three ways:

- A problem on which every rollout fails can be given the start of its solution: as a second,
  guided copy (POPE, Qu et al. 2026), or as guidance that shortens stage by stage.
- A run whose rewards never differ within a group stops, since it could learn nothing.
- The export is the snapshot that solves the most validation problems, or else the starting weights
  if they solve more.

`grpo_problems` finds the problems, `grpo_start` plans their guidance, and `grpo_trainer` trains.
"""

from pathlib import Path

from secot.training.grpo_problems import Problems
from secot.training.grpo_settings import GrpoSettings, require_rollout_server

__all__ = ["GrpoSettings", "train_grpo"]


def train_grpo(settings: GrpoSettings) -> Path:
    """Train, and return the folder of the exported checkpoint."""
    problems = Problems(settings)
    from secot.training import grpo_start, grpo_trainer
    from secot.training.job import Method, run_job

    method = Method(
        "grpo",
        problems.hashes,
        prepare=lambda own, config: grpo_start.prepare(Problems(own), config),
        build=lambda own, config: grpo_trainer.build(Problems(own), config),
        preflight=lambda config: require_rollout_server(settings, config),
    )
    return run_job(method, settings)
