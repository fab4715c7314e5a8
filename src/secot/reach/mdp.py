"""The reachability paper's synthetic MDP, exactly and at any size.

A state is D coordinates of B values. An action sets one coordinate, with logit 2.5 / temperature if
it keeps the value and 0 otherwise. The paper samples, and enumerates at most 2,000 states. But the
Hamming distance to the endpoint is itself a Markov chain on D + 1 states, and every quantity here
is a sum of positive terms on that chain, so tiny probabilities keep their digits.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from secot.errors import UserError
from secot.files import Row

INERTIA = 2.5
MAX_CHAIN = 2000


@dataclass(frozen=True)
class Mdp:
    dims: int
    branching: int
    temperature: float

    @property
    def log_z(self) -> float:
        """Minus the log-probability of one action that changes a value."""
        logit = INERTIA / self.temperature
        return math.log(self.dims) + logit + math.log1p((self.branching - 1) * math.exp(-logit))

    @property
    def spectral_gap(self) -> float:
        return self.branching * math.exp(-self.log_z)

    def i_eff(self, steps: float, kept: float) -> float:
        """Of guidance with `steps` actions, of which `kept` leave their value as it is."""
        return steps * self.log_z - kept * INERTIA / self.temperature

    def moves(self) -> tuple[Any, Any, Any]:
        """For each distance, the chances of coming closer, staying, and moving away."""
        distance = np.arange(self.dims + 1.0)
        change = math.exp(-self.log_z)
        keep = self.dims * math.exp(INERTIA / self.temperature - self.log_z)
        stay = keep + distance * (self.branching - 2) * change
        return distance * change, stay, (self.dims - distance) * (self.branching - 1) * change

    def hit_probability(self, distance: int, horizon: int, radius: int = 1) -> float:
        if distance <= radius:
            return 1.0
        # The walk cannot pass this distance and still come back in time.
        far = min(self.dims, (distance + radius + horizon) // 2 + 1)
        if distance > far or horizon < distance - radius:
            return 0.0
        if far - radius > MAX_CHAIN:
            raise UserError(
                f"the walk can reach more than {MAX_CHAIN:,} distances; lower dims or horizon"
            )
        closer, stay, away = (chances[radius : far + 1] for chances in self.moves())
        step = np.diag(stay) + np.diag(closer[1:], -1) + np.diag(away[:-1], 1)
        step[-1, -1] += away[-1]
        step[0] = np.eye(len(step))[0]
        law = np.eye(len(step))[distance - radius]
        while horizon:
            law = law @ step if horizon & 1 else law
            if horizon := horizon >> 1:
                step = step @ step
                step /= step.sum(1, keepdims=True)
        return min(float(law[0]), 1.0)

    def log_target_mass(self, radius: int = 1) -> float:
        """The stationary law is uniform, so this is the share of states within the radius."""
        near = sum(
            math.comb(self.dims, d) * (self.branching - 1) ** d
            for d in range(min(radius, self.dims) + 1)
        )
        return math.log(near) - math.log(self.branching**self.dims)

    def log_hitting_time(self, distance: int, radius: int = 1) -> float:
        """The expected time from k to k - 1 is (1 + away(k) * that from k + 1) / closer(k)."""
        total, descent = -math.inf, -math.inf
        for k in range(self.dims, radius, -1):
            ways = (self.dims - k) * (self.branching - 1)
            back = descent + math.log(ways) if ways else -math.inf
            descent = float(np.logaddexp(self.log_z, back)) - math.log(k)
            total = float(np.logaddexp(total, descent)) if k <= distance else total
        return total

    def describe(self, distance: int, horizon: int, radius: int = 1) -> Row:
        """A value that a float cannot hold is None, never a false 0 or infinity."""
        hit = self.hit_probability(distance, horizon, radius)
        mass, time = self.log_target_mass(radius), self.log_hitting_time(distance, radius)
        return {
            "hit_probability": hit if hit > 1e-300 or horizon < distance - radius else None,
            "spectral_gap": self.spectral_gap or None,
            "target_mass": math.exp(mass) if mass > -700 else None,
            "expected_hitting_time": math.exp(time) if time < 700 else None,
            "log10_target_mass": mass / math.log(10),
            "log10_expected_hitting_time": time / math.log(10) if distance > radius else None,
            "log10_states": self.dims * math.log10(self.branching),
        }

    def walk(self, states: Any, random: np.random.Generator) -> None:
        """One sampled action for each row of `states`, in place."""
        count = len(states)
        change = (self.branching - 1) * self.dims * math.exp(-self.log_z)
        shifts = random.integers(1, self.branching, count) * (random.random(count) < change)
        where = np.arange(count), random.integers(self.dims, size=count)
        states[where] = (states[where] + shifts) % self.branching
