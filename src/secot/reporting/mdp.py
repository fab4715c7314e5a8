"""`secot mdp`: reach in the synthetic MDP, exactly."""

import json
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from secot.files import Row
from secot.reach.mdp import Mdp
from secot.records.runs import RunSettings, open_run

_NEEDED = ("dims", "branching", "temperature", "horizon", "distance")


class MdpSettings(RunSettings):
    """The chance that an unguided walk comes within a radius of the guided endpoint."""

    dims: int | None = Field(default=None, ge=1, le=100_000)
    """D, the coordinates of a state."""
    branching: int | None = Field(default=None, ge=2, le=1_000_000)
    """B, the values of a coordinate."""
    temperature: float | None = Field(default=None, ge=0.001, le=1e9)
    horizon: int | None = Field(default=None, ge=0, le=10**18)
    """Steps of the walk."""
    distance: int | None = Field(default=None, ge=0)
    """The Hamming distance from the start to the endpoint."""
    radius: int = Field(default=1, ge=0, le=2000)
    split: int = Field(default=0, ge=0, le=100_000)
    """Also estimate the hit probability by splitting, with this many walks per level."""
    seed: int = 0
    paper: bool = False
    """Run the paper's six experiments, and write their tables and figures to --out."""
    out: Path | None = None
    as_json: bool = Field(default=False, alias="json")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = [key for key in _NEEDED if getattr(self, key) is not None]
        if self.paper != bool(self.out) or (self.paper and given):
            raise ValueError("paper and out go together, and with no other setting")
        if missing := [key for key in _NEEDED if key not in given and not self.paper]:
            raise ValueError(f"the setting {missing[0]} is required")
        if (self.distance or 0) > (self.dims or 0):
            raise ValueError("distance cannot exceed dims")
        if self.split * (self.horizon or 0) * (self.dims or 0) > 10**9:
            raise ValueError("split times horizon times dims may be at most a billion")
        return self


def run_mdp(settings: MdpSettings) -> Row:
    """Print the quantities, and return them. One that a float cannot hold is None."""
    if settings.out:
        from secot.reporting.mdp_paper import write_paper

        with open_run(settings.out, "mdp", settings, {}) as run:
            if not run.finished:
                write_paper(run.folder)
        found: Row = {"report": str(settings.out / "report.html")}
    else:
        dims, branching, temperature, horizon, distance = (getattr(settings, k) for k in _NEEDED)
        mdp = Mdp(dims, branching, temperature)
        found = mdp.describe(distance, horizon, settings.radius)
        if settings.split and distance > settings.radius:
            from secot.reach.splitting import split_mdp

            estimate = split_mdp(
                mdp, distance, horizon, settings.radius, settings.split, 4, settings.seed
            )
            found |= {f"splitting_{key}": value for key, value in estimate.items()}
    if settings.as_json:
        print(json.dumps(found))
    else:
        for key, value in found.items():
            shown = f"{value:.6g}" if isinstance(value, float) else value
            print(f"{key.replace('_', ' '):30}{'-' if shown is None else shown}")
    return found
