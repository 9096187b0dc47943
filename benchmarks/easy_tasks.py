"""Generated problems in each recipe's columns, easy enough for a 135M model.

A maker returns one row. Its `target` is the answer for a warm start, in the recipe's form.
"""

import json
from collections.abc import Callable
from random import Random
from typing import Any

Row = dict[str, Any]

_NAMES = [
    "Ada",
    "Ben",
    "Cleo",
    "Dev",
    "Eva",
    "Finn",
    "Gia",
    "Hugo",
    "Iris",
    "Jon",
    "Kim",
    "Leo",
    "Mia",
    "Noor",
    "Omar",
    "Pia",
    "Raj",
    "Sara",
]
_THINGS = [
    "apples",
    "pens",
    "books",
    "coins",
    "cards",
    "shells",
    "stamps",
    "eggs",
    "marbles",
    "cups",
]
_CITIES = [
    "Oslo",
    "Lima",
    "Cairo",
    "Perth",
    "Kyoto",
    "Quito",
    "Accra",
    "Turin",
    "Porto",
    "Hanoi",
    "Dakar",
    "Leeds",
]
_WORDS = [
    "beacon",
    "dropper",
    "keylog",
    "miner",
    "ransom",
    "rootkit",
    "payload",
    "loader",
    "inject",
    "socket",
    "shadow",
    "wallet",
    "token",
    "proxy",
    "stealer",
    "kernel",
    "cipher",
    "botnet",
    "tunnel",
    "spider",
    "vault",
    "cobalt",
    "ember",
    "raven",
]

_STORIES = (
    ("{A} has {x} {T} and buys {y} more. How many does {A} have now?", "+"),
    ("{A} has {x} {T}. {B} has {y} more than {A}. How many does {B} have?", "+"),
    ("{A} gave away {y} {T} and has {x} left. How many did {A} have at first?", "+"),
    ("{A} has {x} {T}, which is {y} fewer than {B} has. How many does {B} have?", "+"),
    ("{A} has {x} {T} and loses {y}. How many are left?", "-"),
    ("{A} has {y} {T} and needs {x}. How many more must {A} get?", "-"),
    ("{A} has {x} {T}, which is {y} more than {B} has. How many does {B} have?", "-"),
    ("{A} and {B} have {x} {T} together. {A} has {y}. How many does {B} have?", "-"),
    ("{A} has {y} boxes with {x} {T} in each. How many {T} are there?", "*"),
    ("{A} sells {x} {T} a day. How many does {A} sell in {y} days?", "*"),
)
_SUMS = (
    ("Solve $x + {y} = {x}$.", "-"),
    ("Solve $x - {y} = {x}$.", "+"),
    ("Solve ${x} - x = {y}$.", "-"),
    ("Solve $x / {y} = {x}$.", "*"),
    ("What is ${y}$ less than ${x}$?", "-"),
    ("What is the sum of ${x}$ and ${y}$?", "+"),
    ("Find the area of a ${x}$ by ${y}$ rectangle.", "*"),
)
_FUNCTIONS: tuple[tuple[str, str, Callable[[list[int], int], Any]], ...] = (
    ("the items above {n}", "[x for x in a if x > {n}]", lambda a, n: [x for x in a if x > n]),
    ("the items below {n}", "[x for x in a if x < {n}]", lambda a, n: [x for x in a if x < n]),
    ("each item times {n}", "[x * {n} for x in a]", lambda a, n: [x * n for x in a]),
    ("each item plus {n}", "[x + {n} for x in a]", lambda a, n: [x + n for x in a]),
    ("the first {n} items", "a[:{n}]", lambda a, n: a[:n]),
    ("the last {n} items", "a[-{n}:]", lambda a, n: a[-n:]),
    ("all but the first {n} items", "a[{n}:]", lambda a, n: a[n:]),
    ("the sum plus {n}", "sum(a) + {n}", lambda a, n: sum(a) + n),
    ("the largest item minus {n}", "max(a) - {n}", lambda a, n: max(a) - n),
    ("the {n} smallest items, sorted", "sorted(a)[:{n}]", lambda a, n: sorted(a)[:n]),
)


def _one_step(draw: Random, forms: tuple[tuple[str, str], ...], most: int) -> tuple[str, str, int]:
    """A question, its working and its answer."""
    form, sign = draw.choice(forms)
    y, x = sorted(draw.sample(range(2, 10 if sign == "*" else most), 2))
    first, second = draw.sample(_NAMES, 2)
    value = {"+": x + y, "-": x - y, "*": x * y}[sign]
    text = form.format(A=first, B=second, T=draw.choice(_THINGS), x=x, y=y)
    return text, f"{x} {sign} {y} = {value}", value


def story(draw: Random) -> Row:
    question, working, value = _one_step(draw, _STORIES, 13)
    return dict.fromkeys(("answer", "target"), f"{working}\n#### {value}") | {"question": question}


def hard_story(draw: Random) -> Row:
    """A product of two three-digit numbers, which such a model cannot compute."""
    form = draw.choice([form for form, sign in _STORIES if sign == "*"])
    x, y = draw.sample(range(111, 1000), 2)
    question = form.format(A=draw.choice(_NAMES), T=draw.choice(_THINGS), x=x, y=y)
    return {"question": question, "answer": f"{x} * {y} = {x * y}\n#### {x * y}"}


def equation(draw: Random) -> Row:
    problem, working, value = _one_step(draw, _SUMS, 20)
    solution = f"{working}\n\\boxed{{{value}}}"
    return {"problem": problem, "solution": solution, "target": solution}


def fact(draw: Random) -> Row:
    people, cities = draw.sample(_NAMES, 3), draw.sample(_CITIES, 3)
    text = " ".join(f"{name} lives in {city}." for name, city in zip(people, cities, strict=True))
    asked = draw.randrange(3)
    question, answer = draw.choice(
        [
            (f"Where does {people[asked]} live?", cities[asked]),
            (f"Who lives in {cities[asked]}?", people[asked]),
        ]
    )
    return {"question": f"{text} {question}", "answer": answer}


def record(draw: Random) -> Row:
    facts = {
        "buyer": draw.choice(_NAMES[:9]),
        "seller": draw.choice(_NAMES[9:]),
        "item": draw.choice(_THINGS),
        "count": draw.randint(2, 60),
        "city": draw.choice(_CITIES),
    }
    forms = (
        "{buyer} bought {count} {item} from {seller} in {city}.",
        "In {city}, {seller} sold {buyer} {count} {item}.",
        "{count} {item} went from {seller} to {buyer} at the {city} market.",
    )
    answer = {key: facts[key] for key in draw.sample([*facts], 3)}
    schema = {key: "integer" if key == "count" else "string" for key in answer}
    text = draw.choice(forms).format(**facts)
    return {"text": text, "schema": schema, "answer": answer, "target": json.dumps(answer)}


def function(draw: Random) -> Row:
    (words, body, compute), n = draw.choice(_FUNCTIONS), draw.randint(2, 4)
    lists = [draw.sample(range(1, 10), 5), [5, 1, 4, 2, 3, 9], [8, 0, 3, 3, 7, 2, 4]]
    return {
        "prompt": f"Write f(a), which returns {words.format(n=n)}.",
        "test_list": [f"assert f({each}) == {compute(each, n)}" for each in lists],
        "target": f"```python\ndef f(a):\n    return {body.format(n=n)}\n```",
    }


def rule(draw: Random) -> Row:
    words, needs = draw.sample(_WORDS, draw.randint(2, 3)), draw.choice(["any", "all"])
    joined = {"any": " or ", "all": " and "}[needs].join(words)
    strings = "".join(f'    ${name} = "{word}"\n' for name, word in zip("abc", words, strict=False))
    text = f"rule found {{\n  strings:\n{strings}  condition:\n    {needs} of them\n}}"
    return {"description": f"Files that contain {joined}.", "rule": text, "target": text}


def distinct_rows(make: Callable[[Random], Row], count: int) -> list[Row]:
    """No two are equal, so those that are held out are never trained on."""
    draw, rows = Random(0), {}
    while len(rows) < count:
        row = make(draw)
        rows[json.dumps(row)] = row
    return list(rows.values())
