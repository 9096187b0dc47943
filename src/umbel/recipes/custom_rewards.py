"""Rewards for custom.toml. Higher is better, and None means "not scored".

A function gets the arguments that it names: `completion`, `prompt`, `row`, or any column.
"""

import re


def correct(completion: str, answer: str) -> float:
    """1 if the first line has the answer. Looking no further keeps long lists from paying."""
    first_line = completion.strip().partition("\n")[0]
    gold = str(answer).rpartition("####")[2].strip()  # some data sets work up to "#### 72"
    return float(bool(re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", first_line, re.IGNORECASE)))


def brevity(completion: str) -> float:
    """Shorter is better, but silence earns nothing."""
    words = len(completion.split())
    return 1 / words if words else 0.0
