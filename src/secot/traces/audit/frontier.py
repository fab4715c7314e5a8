"""What a search has listed and expanded so far, which tells why a state was the wrong one."""

from collections.abc import Iterable

from secot.search.tree import Branch
from secot.traces.audit.lines import Auditor, Mistake


class History:
    def __init__(self, auditor: Auditor, root: str) -> None:
        self.auditor = auditor
        self.listed = {root: Branch("", root)}
        """Each state, with the branch that first listed it."""
        self.expanded: set[str] = set()

    def add(self, state: str, branches: Iterable[Branch]) -> None:
        self.expanded.add(state)
        for branch in branches:
            self.listed.setdefault(branch.state, branch)

    def is_waiting(self, state: str) -> bool:
        branch = self.listed.get(state)
        return branch is not None and branch.status != "dead" and state not in self.expanded

    def wrong_state(
        self, number: int, start: int, end: int, state: str, due: str | None
    ) -> Mistake:
        """The model expanded `state`, where `due` was next or, if None, the step should end."""
        noun, branch = self.auditor.noun, self.listed.get(state)
        if not self.expanded:
            kind, why = "wrong root", "which is not the root"
        elif state in self.expanded:
            kind, why = f"{noun} expanded twice", "which it has expanded before"
        elif branch is None:
            kind, why = f"unlisted {noun} expanded", "which it never listed"
        elif branch.status != "dead":
            kind, why = "frontier out of order", "whose turn has not come"
        elif self.auditor.trace_format.marked:
            kind, why = f"dead {noun} expanded", "which it has marked dead"
        else:
            # An unmarked trace lists a wall like any state, and shows only here that it missed it.
            kind, why = f"missed {branch.reason}", f"which is ruled out ({branch.reason})"
        instead = "the step should end" if due is None else f"{due or 'the root'} was due"
        detail = f"it expands {state}, {why}; {instead}"
        return Mistake(number, kind, detail, start, end, state, due)

    def dropped(self, number: int, start: int, end: int, due: str) -> Mistake:
        kind = f"dropped frontier {self.auditor.noun}"
        return Mistake(number, kind, f"{due} was due, and is never expanded", start, end, due, due)
