"""Draw less often the prompts whose groups have had no variance, as they give no gradient."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from umbel.data.rows import Rows
from umbel.groups import Group

LONGEST_WAIT = 16  # epochs. The model changes, so no prompt is given up for good
_FEWEST_GROUPS = 2  # before a prompt counts as never solved
_ANSWER_CHARACTERS = 200


class _History(NamedTuple):
    groups: int = 0
    flat: int = 0  # how many of the latest groups in a row had no variance
    wait: int = 0  # how many more times it is passed over
    answer: str | None = ""  # how its commonest last completion ended; `None` once it is solved


class Curriculum:
    """After k groups in a row without variance, a prompt is passed over for 2^k epochs. This is
    counted and not drawn, so it is the same on every rank and after resuming."""

    def __init__(self, rows: Rows, fingerprint: list[int]) -> None:
        self._rows, self._fingerprint = rows, fingerprint
        self._by_index: dict[int, _History] = {}
        self._passed_over = 0

    def passes_over(self, index: int) -> bool:
        """Call it each time that the row comes up."""
        history = self._by_index.get(index)
        if not history or not history.wait:
            return False
        self._by_index[index] = history._replace(wait=history.wait - 1)
        self._passed_over += 1
        return True

    def take_count(self) -> int:
        """How many rows were passed over since the last call."""
        count, self._passed_over = self._passed_over, 0
        return count

    def observe(self, index: int, group: Group, is_flat: bool, is_solved: bool) -> None:
        before, answer = self._by_index.get(index, _History()), None
        flat = before.flat + 1 if is_flat else 0
        if before.answer is not None and not is_solved:
            ends = Counter(each.text[-_ANSWER_CHARACTERS:] for each in group.completions)
            answer = ends.most_common(1)[0][0]
        wait = min(2**flat, LONGEST_WAIT) if flat else 0
        self._by_index[index] = _History(before.groups + 1, flat, wait, answer)

    def never_solved(self) -> Iterator[dict[str, Any]]:
        """The most often tried come first."""
        rows = self._rows
        for index, each in sorted(self._by_index.items(), key=lambda it: (-it[1].groups, it[0])):
            if each.answer is not None and each.groups >= _FEWEST_GROUPS:
                found = {"place": rows.place(index), "row": rows[index]}
                yield found | {"groups": each.groups, "answer": each.answer}

    def state_dict(self) -> dict[str, Any]:
        histories = self._by_index
        return {"rows": self._fingerprint, "indices": [*histories], "seen": [*histories.values()]}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Rows are known by their number, so what was seen of other data is not kept."""
        if state and state["rows"] == self._fingerprint:
            seen = map(_History._make, state["seen"])
            self._by_index = dict(zip(state["indices"], seen, strict=True))
