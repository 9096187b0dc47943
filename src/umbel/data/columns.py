"""Match column names as people mean them: `Question ` is `question`."""

import re
from collections.abc import Collection, Iterable
from typing import Any


def folded(name: str) -> str:
    return re.sub(r"[\s_\u200b\ufeff-]+", "", name).casefold()


def respellings(found: Iterable[str], wanted: Collection[str]) -> dict[str, str]:
    """For each wanted column that is there only in another spelling: {as found: as wanted}."""
    found = list(found)
    by_folded = {folded(name): name for name in wanted if name not in found}
    renames = {
        name: by_folded[folded(name)]
        for name in found
        if isinstance(name, str) and name not in wanted and folded(name) in by_folded
    }
    targets = list(renames.values())
    return {name: target for name, target in renames.items() if targets.count(target) == 1}


class LenientRow(dict[str, Any]):
    """A row for code that names its columns only as it runs."""

    def __missing__(self, key: str) -> Any:
        for name in respellings(self, [key]) if isinstance(key, str) else ():
            return self[name]
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default
