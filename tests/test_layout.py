"""Imports run one way."""

import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import umbel


def test_no_part_imports_one_that_imports_it_and_the_outer_parts_stay_outside():
    root, imports = Path(umbel.__file__).parent, defaultdict(set)
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        found = re.findall(r"(?m)^\s*(?:from|import) umbel\.(\w+)", path.read_text("utf-8"))
        imports[part] |= set(found) - {part}
    order = list(TopologicalSorter(imports).static_order())  # it raises on a cycle
    assert order.index("model") < order.index("sampling") < order.index("trainer")
    for outer, allowed in {"cli": {"__main__"}, "compat": {"__init__", "cli"}}.items():
        assert {part for part, used in imports.items() if outer in used} == allowed
