"""The advice of a message about data or a config file is followed, and then the message is gone.

A case is words of the message, the input that gets it, and each way to follow the advice. An input
is a dict of files (a name with a dot or a slash), keys of `data`, and other keys. A way is laid
over the wrong input, and `None` removes a key or a file.
"""

import errno
import gzip
import json
import os
import tempfile
import threading
import zipfile
from contextlib import chdir
from datetime import date
from itertools import count
from pathlib import Path

import datasets
import pandas
import pytest
from tokenizers import normalizers

import umbel
from tests.test_sources import write_book
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer
from umbel import InputError
from umbel.config import load_config
from umbel.config.data import DataConfig
from umbel.data.limits import ROW_CHARACTERS

ROW, OTHER = {"prompt": "q", "answer": "7"}, {"prompt": "r", "answer": "8"}
ROWS = [ROW, OTHER]
JSONL, CSV = "".join(json.dumps(row) + "\n" for row in ROWS), "prompt,answer\nq,7\nr,8\n"
TABLE = [line.split(",") for line in CSV.split()]
USER, SYSTEM = {"role": "user", "content": "Add up"}, {"role": "system", "content": "Be brief"}
GOOD, BAD = {"text": "a", "score": 1}, {"text": "b", "score": 0}
CARD = "---\nconfigs:\n" + "".join(f"- config_name: {n}\n  data_files: {n}.jsonl\n" for n in "ab")
HUB_LIKE = {"set/README.md": CARD + "---\n", "set/a.jsonl": JSONL, "set/b.jsonl": JSONL}
OFFLINE = {"rewards": None, "sampling": {"prompts": 1}}
LAST_ONLY = "{{ messages[-1].content }}"


def file(name, content, **keys):
    return {name: content, "train": {"path": name, **keys}}


def source(path, **keys):
    return {"train": {"path": path, **keys}}


def asks(*prompts):
    return {"train": [{"prompt": prompt} for prompt in prompts]}


def group(*completions, **columns):
    return OFFLINE | {"train": [{"prompt": "p", "completions": [*completions]} | columns]}


def book(**sheets):
    return lambda path: write_book(path, **sheets)


def archive(path):
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("a.csv", CSV)


def model(template=CHAT_TEMPLATE, strips=False, **changes):
    """A model's folder. If it `strips`, its tokenizer makes no tokens of white space."""

    def save(path):
        tokenizer = make_tokenizer(template, adds_bos=not strips)
        if strips:
            tokenizer.backend_tokenizer.normalizer = normalizers.Strip()
        for name, value in changes.items():
            setattr(tokenizer, name, value)
        tokenizer.save_pretrained(path)
        make_model().save_pretrained(path)

    return {"./m": save, "model": "m"}


def code(text):
    return {"code.py": text}


def stream(*rows):
    def read():
        yield from rows

    return read


def endless():
    yield from ({"prompt": f"q{n}"} for n in count())


def dies_outside(process):
    return lambda row: row if os.getpid() == process else os._exit(3)


def holding(lock):
    return lambda row: lock and row


OF_FILES = [
    (
        "Unpack it with gunzip",
        file("a.jsonl.gz", gzip.compress(JSONL.encode())),
        file("a.jsonl", JSONL),
    ),
    ("git lfs pull", file("a.csv", "version https://git-lfs.github.com/spec/v1\n"), {"a.csv": CSV}),
    ("not a spreadsheet. Remove the key", file("a.csv", CSV, sheet="S"), source("a.csv")),
    ("Save it as UTF-8 text", file("a.txt", "q\0\n", encoding="utf-8"), {"a.txt": "q\n"}),
    (
        "Give it an extension",
        file("a.dat", CSV),
        file("a.csv", CSV),
        file("a.txt", CSV),
        source("a.dat", format="csv"),
    ),
    (
        "add a header",
        file("a.txt", "q\t7\nr\t8\n"),
        {"a.txt": "prompt\tanswer\nq\t7\nr\t8\n"},
        source("a.txt", format="text"),
    ),
    ("Write it again", file("a.parquet", "PAR1"), {"a.parquet": pandas.DataFrame(ROWS).to_parquet}),
    ("Correct the path ... 'a.csv'", {"a.csv": CSV, "train": "aa.csv"}, {"train": "a.csv"}),
    (
        "Write one such as cp1251",
        file("a.csv", CSV, encoding="ansi-9"),
        source("a.csv", encoding="cp1251"),
    ),
    (
        "If that is wrong, set data.train.encoding",
        file("a.txt", "čtyři dny".encode("cp1250")),
        source("a.txt", encoding="cp1250"),
        {"a.txt": "čtyři dny"},
    ),
    (
        "To read it, set data.train.encoding",
        file("a.txt", "三加四".encode("gbk"), encoding="utf-8"),
        source("a.txt", encoding="gbk"),
        {"a.txt": "三加四"},
    ),
    (
        "Write one object per line, or one array",
        file("a.json", "{'prompt': 'q'}"),
        {"a.json": JSONL},
        {"a.json": json.dumps(ROWS)},
    ),
    ("Write a row, such as", file("a.json", JSONL + "7"), {"a.json": JSONL + '{"prompt": "7"}'}),
    (
        "Flatten it",
        file("a.json", f'{{"prompt": "q", "x": {"[" * 101}1{"]" * 101}}}'),
        {"a.json": '{"prompt": "q", "x": [1]}'},
    ),
    (
        "bracket that is never closed",
        file("a.json", lambda path: path.write_text('{"prompt": "q' + " " * ROW_CHARACTERS)),
        {"a.json": lambda path: path.write_text('{"prompt": "q"}' + " " * ROW_CHARACTERS)},
    ),
    (
        "or write one row per line",
        file("a.txt", lambda path: path.write_text("q" + " " * ROW_CHARACTERS + "r")),
        {"a.txt": "q\nr\n"},
    ),
    (
        "Put quotes around text that holds ','",
        file("a.csv", CSV + "a, b,9\n"),
        {"a.csv": CSV + '"a, b",9\n'},
        {"a.csv": CSV},
    ),
    (
        "Close it, and write a quote inside",
        file("a.csv", CSV + '"say "a",9\n'),
        {"a.csv": CSV + '"say ""a""",9\n'},
    ),
    ("Rename one", file("a.csv", "prompt,prompt\nq,r\n"), {"a.csv": "prompt,hint\nq,r\n"}),
    ("If it is not data, remove it", file("a.csv", CSV + "Total,15\n"), {"a.csv": CSV}),
    ("Add at least one", file("a.csv", "prompt\n"), {"a.csv": "prompt\nq\n"}),
    ("mean nothing for files. Remove them", file("a.csv", CSV, revision="main"), source("a.csv")),
    (
        "To read another, set data.train.sheet",
        file("a.xlsx", book(A=TABLE, B=TABLE)),
        source("a.xlsx", sheet="B"),
    ),
    (
        "'A']). Name one of those",
        file("a.xlsx", book(A=TABLE), sheet="B"),
        source("a.xlsx", sheet="A"),
    ),
    (
        "Give every column a name",
        file("a.xlsx", book(A=[*TABLE, ["s", 9, "hard"]])),
        {"a.xlsx": book(A=[["prompt", "answer", "level"], ["s", 9, "hard"]])},
        {"a.xlsx": book(A=[*TABLE, ["s", 9]])},
    ),
    ("If it is a zip archive, unpack it", file("a.zip", archive), file("a.csv", CSV)),
    (
        "save it again as .xlsx or CSV",
        file("a.xlsx", b"PK\x03\x04"),
        {"a.xlsx": book(A=TABLE)},
        file("a.csv", CSV),
    ),
    (
        "format it as text",
        file("a.xlsx", book(A=[["prompt"], [date(2024, 1, 2)]])),
        {"a.xlsx": book(A=[["prompt"], ["1/2"]])},
    ),
]

OF_SOURCES = [
    ("Correct the pattern", {"a.csv": CSV, "train": "*.cvs"}, {"train": "*.csv"}),
    (
        "a split goes in a table",
        {"d/a.csv": CSV, "train": "d[:50%]"},
        source("d", split="train[:50%]"),
    ),
    ("text file. Add one", {"d/a.png": "", "train": "d"}, {"d/a.png": None, "d/a.csv": CSV}),
    (
        "list it as a source",
        {"d/a.csv": CSV, "d/more.txt": "s\n", "train": "d"},
        {"train": ["d", "d/more.txt"]},
        {"train": ["d/a.csv", "d/more.txt"]},
    ),
    (
        "no split 'train' ... Name one, as in",
        {"d/dev.csv": CSV, "d/test.csv": CSV, "train": "d"},
        source("d", split="dev") | {"then": "several splits"},
    ),
    (
        "no split 'test' ... Name one, as in",
        {"eval": datasets.DatasetDict(exam=datasets.Dataset.from_list(ROWS))},
        {
            "eval": {
                "path": datasets.DatasetDict(exam=datasets.Dataset.from_list(ROWS)),
                "split": "exam",
            }
        },
    ),
    (
        'To read them all, set data.train.split = "all"',
        file("a.xlsx", book(Train=TABLE, Test=TABLE)),
        source("a.xlsx", split="all"),
    ),
    ("Check its `config` and `split`", HUB_LIKE | {"train": "set"}, source("set", config="a")),
    ("Check the spelling", {"data/sums/a.csv": CSV, "train": "data/smus"}, {"train": "data/sums"}),
    ("Name a local file", source("some/set", if_unreachable="skip"), file("a.csv", CSV)),
    (
        "Write it as in train[:10%]",
        source(ROWS * 5, split="train[10%]"),
        source(ROWS * 5, split="train[:10%]"),
    ),
    (
        "'promt' ... Correct it",
        source(ROWS, rename={"promt": "q"}) | {"prompt": "{q}"},
        source(ROWS, rename={"prompt": "q"}),
    ),
    (
        "Rename it too",
        source(ROWS, rename={"answer": "prompt"}),
        source(ROWS, rename={"answer": "prompt", "prompt": "old"}),
    ),
    ("leaves none to train on. Lower it", {"train": ROWS, "eval_share": 2}, {"eval_share": 1}),
    (
        "loader: code.py:f is not a function",
        code("f = 1") | source("x", loader="code.py:f"),
        code("def f(path): return [path]"),
    ),
    (
        "loading 'x' failed. Fix the error",
        source("x", loader=lambda path: [path + 1]),
        source("x", loader=lambda path: [path]),
    ),
    (
        "Return a list or a Dataset",
        source("x", loader=lambda path: None),
        source("x", loader=lambda path: ROWS),
        source("x", loader=lambda path: datasets.Dataset.from_list(ROWS)),
    ),
    ("it runs data.transform, which is not set. Remove it", {"workers": 2}, {"workers": None}),
    (
        "it must be fn(row) or",
        {"transform": lambda: ROW},
        {"transform": lambda row: row},
        {"transform": lambda row, tokenizer: row},
    ),
    (
        "transform: code.py:f is not a function",
        code("f = 1") | {"transform": "code.py:f"},
        code("def f(row): return row"),
    ),
    ("Return the row", {"transform": lambda row: None}, {"transform": lambda row: row}),
    (
        "Fix it, or return None to drop",
        {"train": [ROW, {"prompt": "r"}], "transform": lambda row: {"x": row["answer"]}},
        {"transform": lambda row: {"x": row.get("answer")}},
        {"transform": lambda row: row if "answer" in row else None, "then": "dropped 1 of 2"},
    ),
    (
        "Name it as file.py:name instead",
        {"transform": holding(threading.Lock()), "workers": 1},
        code("import threading\nlock = threading.Lock()\ndef f(row): return lock and row")
        | {"transform": "code.py:f"},
    ),
    (
        "Try it without data.workers",
        {
            "transform": dies_outside(os.getpid()),
            "workers": 1,
        },
        {"workers": None},
    ),
]

OF_STREAMS = [
    (
        "cannot read ... a.csv: No such file or directory. Check it",
        {
            "a.csv": CSV,
            "train": [
                {"path": "a.csv", "streaming": True},
                {"path": "a.csv", "loader": lambda path: Path(path).unlink() or ROWS},
            ],
        },
        source("a.csv", streaming=True),
    ),
    ("Set steps", {"train": endless, "steps": None}, {"steps": 2}),
    (
        "in place of any epochs",
        {"train": endless, "steps": None, "epochs": 2},
        {"steps": 2, "epochs": None},
    ),
    (
        "`every` in place of",
        {"train": endless, "checkpoint": {"every_epochs": 1}},
        {"checkpoint": {"every": 1}},
    ),
    ("such as 100", {"train": endless, "eval_share": 0.1}, {"eval_share": 100}),
    (
        "as in train[:1000]",
        source(endless, split="train[:10%]"),
        source(endless, split="train[:1000]"),
    ),
    (
        "after data.eval_share's. Lower that",
        {"train": stream(*ROWS), "eval_share": 2},
        {"eval_share": 1},
    ),
    (
        "data.train: the stream has no rows. Pass a fresh one",
        {"train": iter([])},
        {"train": stream(*ROWS)},
    ),
    (
        "data.eval: the stream has no rows. Pass a fresh one",
        {"eval": iter([])},
        {"eval": stream(*ROWS)},
    ),
    (
        "reading the stream failed. Fix the error",
        {"train": (1 / 0 for _ in "a")},
        {"train": stream(*ROWS)},
    ),
    (
        "rows in a row. Return the row",
        {"train": endless, "transform": lambda row: None},
        {"transform": lambda row: row},
    ),
    (
        "Add a reward, or give them as a file",
        OFFLINE | file("a.json", json.dumps(group(GOOD, BAD)["train"]), streaming=True),
        {"rewards": [lambda completion: 1], "sampling": {"max_tokens": 8}, "then": "are not used"},
        source("a.json"),
        group(GOOD, BAD),
        {"train": datasets.Dataset.from_list(group(GOOD, BAD)["train"])},
    ),
]

DROP = {
    "transform": lambda row: row if row.get("prompt") == "q" else None,
    "then": "dropped 1 of 2",
}
FILL_OR_REMOVE = asks("q", "r"), asks("q"), DROP

OF_PROMPTS = [
    (
        'Add it, or set a template such as data.prompt = "{question}"',
        {"train": [{"question": "q"}]},
        {"train": [{"question": "q", "prompt": "q"}]},
        {"prompt": "{question}"},
    ),
    (
        "Add it, or remove the row",
        {"train": [ROW | {"tone": "Be kind"}, OTHER], "system": "{tone}"},
        {"train": [row | {"tone": "Be kind"} for row in ROWS]},
        {"train": [ROW | {"tone": "Be kind"}]},
    ),
    (
        "write {{name}} to keep the braces",
        {"prompt": "{prompt} {name}"},
        {"prompt": "{prompt} {prompt}"},
        {"prompt": "{prompt} {{name}}"},
    ),
    (
        "is null ... Fill it in or remove the row",
        asks("q", None) | {"prompt": "Q: {prompt}"},
        *FILL_OR_REMOVE,
    ),
    ('Write "{prompt}"', {"prompt": "prompt"}, {"prompt": "{prompt}"}),
    ("is empty, as 'prompt' is. Fill it in", asks("q", ""), *FILL_OR_REMOVE),
    ("the prompt is empty. Fill it in", asks("q", [{"type": "text", "text": ""}]), *FILL_OR_REMOVE),
    ("all its messages are. Fill it in", asks("q", [USER | {"content": ""}]), *FILL_OR_REMOVE),
    ("is blank ... Fill it in", asks("q", " "), *FILL_OR_REMOVE),
    ("Make it text, or a list of messages", asks(7), asks("7"), asks([USER])),
    ('"{column_1}" picks a cell', file("a.json", '[["q", 7], ["r", 8]]'), {"prompt": "{column_1}"}),
    (
        "Make it text, or remove the row",
        asks("q", [USER | {"content": [{"type": "image"}]}]),
        asks("q", [USER]),
        asks("q"),
    ),
    (
        "no tokens. Fill it in or remove the row",
        model(None, strips=True) | asks("q", " "),
        asks("q", "r"),
        asks("q"),
    ),
    ("the prompt holds half a character ... Remove it", asks("q\ud83d"), asks("q")),
    ("drop such rows with a data.transform", {"train": [ROW, OTHER | {"split": "test"}]}, DROP),
    (
        "remove {answer}, or write {{answer}}",
        {"train": ROWS, "prompt": "{prompt} {answer}"},
        {"prompt": "{prompt}"},
        {"prompt": "{prompt} {{answer}}"},
    ),
    (
        "should not read it, take it out",
        {"train": [ROW | {"prompt": "q Answer: 7"}]},
        {"train": [ROW]},
    ),
    (
        'set data.ignore_columns = ["image"]',
        {"train": [ROW | {"image": "cat.png"}]},
        {"ignore_columns": ["image"]},
    ),
    (
        "leaves no room for a prompt ... Lower it",
        {"sampling": {"max_tokens": 256}},
        {"sampling": {"max_tokens": 200}},
    ),
    (
        "Raise that to keep it",
        asks("q", "x" * 50) | {"max_prompt_tokens": 30, "eval": ["y" * 50, "z"]},
        {"max_prompt_tokens": 69},
    ),
    ("No row is short enough ... Raise that", {"max_prompt_tokens": 3}, {"max_prompt_tokens": 24}),
    (
        "None of the last ... Raise that",
        {"train": endless, "max_prompt_tokens": 3},
        {"max_prompt_tokens": 24},
    ),
    (
        "skip such rows: data.max_prompt_tokens = 248",
        asks("q", "x" * 230),
        asks("q", "x" * 229),
        {"sampling": {"max_tokens": 7}},
        {"max_prompt_tokens": 248},
    ),
]

OF_CHAT_TEMPLATES = [
    (
        "Remove the key, or use an instruction-tuned",
        model(None) | {"chat": True},
        {"chat": None},
        model(),
    ),
    (
        "data.system sets another. Remove one",
        asks([SYSTEM, USER]) | {"system": "Be kind"},
        asks([USER]),
        {"system": None},
    ),
    (
        "data.chat is false. Give prompts as text",
        asks([USER]) | {"chat": False},
        asks("q"),
        {"chat": None},
    ),
    ("no template. Give prompts as text", asks([USER]) | model(None), asks("q"), model()),
    (
        "Name a model that has one",
        {"./donor": make_tokenizer().save_pretrained, "chat_template": "donor"},
        {"./donor": make_tokenizer(CHAT_TEMPLATE).save_pretrained},
    ),
    (
        "['default']). Name one of those, a .jinja file or a model",
        {"chat_template": "chatml"},
        {"chat_template": "default"},
        {"a.jinja": LAST_ONLY, "chat_template": "a.jinja"},
        model() | {"chat_template": "m"},
    ),
    (
        "Name a file",
        {"a.jinja/b.jinja": LAST_ONLY, "chat_template": "a.jinja"},
        {"chat_template": "a.jinja/b.jinja"},
    ),
    (
        "no default. Choose from ... 'terse'",
        model({"terse": LAST_ONLY, "full": CHAT_TEMPLATE}),
        {"chat_template": "terse"},
        {"chat_template": "full"},
    ),
    (
        "Change the messages, or data.system",
        {
            "chat_template": "{{ raise_exception('one only') if messages[1] }}" + LAST_ONLY,
            "system": "Be brief",
        },
        {"system": None},
    ),
    (
        "refused the prompt: one only. Change the messages",
        asks([SYSTEM, USER])
        | {"chat_template": "{{ raise_exception('one only') if messages[1] }}" + LAST_ONLY},
        asks([USER]),
    ),
    (
        "Correct it. Did you mean 'greeting'",
        {"chat_template": "{{ greeting }}" + LAST_ONLY, "chat_template_args": {"greting": "Oi"}},
        {"chat_template_args": {"greeting": "Oi"}},
    ),
    (
        "Put its text in a user message, or set data.chat_template",
        asks([SYSTEM, USER]) | {"chat_template": LAST_ONLY},
        asks([USER | {"content": "Be brief. Add up"}]),
        {"chat_template": CHAT_TEMPLATE},
    ),
    (
        "should read it, put it in a user message",
        asks([USER, {"role": "assistant", "content": "Seven"}, USER])
        | {"chat_template": LAST_ONLY},
        asks([USER | {"content": "Add up. Seven. Add up"}]),
    ),
]

LONG = {"text": "x" * 300, "score": 0}
PAIRED = {"responses": ["a", "b"], "scores": [1, 0]}
AS_PAIRS = OFFLINE | {"train": [{"prompt": "p"} | PAIRED]}
RIGHT = group(GOOD, BAD)

OF_SCORED_COMPLETIONS = [
    (
        "Add a reward, such as",
        OFFLINE,
        code("def f(completion): return 1")
        | {"rewards": [{"use": "code.py:f"}], "sampling": {"max_tokens": 8}},
        RIGHT,
        AS_PAIRS,
    ),
    (
        "Remove the rewards to train on them",
        {"train": RIGHT["train"], "sampling": {"max_tokens": 8}},
        {"rewards": None},
    ),
    (
        "Name training groups",
        group(GOOD, BAD, split="eval", step=1),
        group(GOOD, BAD, split="train", step=1),
    ),
    ("no EOS to end completions with. Give it one", RIGHT | model(eos_token=None), model()),
    (
        "the model takes only 256. Lower it",
        RIGHT | {"max_sequence_tokens": 257},
        {"max_sequence_tokens": 256},
    ),
    (
        "Raise that, or skip it with data.max_prompt_tokens",
        OFFLINE
        | {
            "train": [*group(GOOD, BAD, prompt="x" * 30)["train"], *RIGHT["train"]],
            "shuffle": False,
            "max_sequence_tokens": 40,
        },
        {"max_sequence_tokens": 50},
        {"max_prompt_tokens": 39},
    ),
    (
        "cut such ones: data.max_sequence_tokens = 256",
        group(GOOD, LONG),
        RIGHT,
        {"max_sequence_tokens": 256},
    ),
    (
        "no text and no EOS. Remove it",
        group(GOOD, BAD, BAD | {"text": ""}) | {"add_eos": False},
        RIGHT,
    ),
    ("Keep one", group(GOOD, BAD, **PAIRED), RIGHT, AS_PAIRS),
    (
        "Give each one a score",
        OFFLINE | {"train": [{"prompt": "p"} | PAIRED | {"scores": [1]}]},
        AS_PAIRS,
    ),
    ("no scored completions, found ... Write", group(completions="a"), RIGHT, AS_PAIRS),
    (
        "Add one, or remove the row",
        OFFLINE | {"train": group(GOOD)["train"] + RIGHT["train"]},
        {"train": RIGHT["train"] * 2},
        RIGHT,
    ),
    ('Write {"text": "...", "score": 1.0}', group(GOOD, "b"), RIGHT),
    ("the text holds half a character. Remove it", group(GOOD, BAD | {"text": "b\ud83d"}), RIGHT),
    (
        "Write true or false",
        group(GOOD, BAD | {"truncated": "no"}),
        group(GOOD, BAD | {"truncated": True}),
        group(GOOD, BAD | {"truncated": False}),
    ),
    (
        "Give it one, or remove the completion",
        group(GOOD, BAD, {"text": "c"}),
        group(GOOD, BAD, {"text": "c", "score": 0}),
        RIGHT,
    ),
    ("Write a finite number, unquoted", group(GOOD, BAD | {"score": "0"}), RIGHT),
]


def config_file(name, content):
    return {name: content, "config": name}


OF_CONFIGS = [
    (
        "Text needs quotes",
        config_file("c.toml", "data.system = Hi"),
        {"c.toml": 'data.system = "Hi"'},
    ),
    (
        "needs 'single quotes'",
        config_file("c.toml", r'data.system = "\sqrt"'),
        {"c.toml": r"data.system = '\sqrt'"},
    ),
    (
        "QUOTATION MARK: type it plainly",
        config_file("c.toml", "data.system = “Hi”"),
        {"c.toml": 'data.system = "Hi"'},
    ),
    (
        "Indent with spaces",
        config_file("c.yaml", "data:\n\tsystem: Hi"),
        {"c.yaml": "data:\n  system: Hi"},
    ),
    (
        "starts with a brace",
        config_file("c.yaml", "data:\n  prompt: {prompt} now"),
        {"c.yaml": 'data:\n  prompt: "{prompt} now"'},
    ),
    (
        "or holds a colon",
        config_file("c.yaml", "data:\n  system: Note: be brief"),
        {"c.yaml": 'data:\n  system: "Note: be brief"'},
    ),
    ("Check the file", config_file("c.yaml", "[" * 2000), {"c.yaml": "seed: 1"}),
    ("Add them", config_file("c.yaml", ""), {"c.yaml": "seed: 1"}),
    (
        "If that is wrong, save it as UTF-8",
        config_file("c.toml", 'data.system = "Un café noir"'.encode("cp1252")),
        {"c.toml": 'data.system = "Un café noir"'},
    ),
    (
        "To read it, save it as UTF-8",
        config_file("c.toml", "# déjà vu\n".encode() + b"# caf\xe9\n"),
        {"c.toml": "# déjà vu\n# café\n"},
    ),
    (
        'Write a template in quotes, as in "{question}"',
        {"train": [{"question": "q"}], "prompt": {"question": None}},
        {"prompt": "{question}"},
    ),
    (
        "Write file.py:name",
        {"transform": 3},
        code("def f(row): return row") | {"transform": "code.py:f"},
    ),
    (
        "without loader. Set that, or remove it",
        file("a.csv", CSV, options={"size": 2}),
        source("a.csv", options={"size": 2}, loader=lambda path, size: [path] * size),
        source("a.csv"),
    ),
    (
        "Move it into options",
        source("x", loader=lambda path, split: [split], split="dev"),
        source("x", loader=lambda path, split: [split], options={"split": "dev"}),
    ),
    (
        "it is empty. Name a file, a folder",
        {"train": "", "d/a.csv": CSV},
        {"train": "d/a.csv"},
        {"train": "d"},
    ),
    (
        "found 3. Name a file, a folder",
        {"train": 3, "d/a.csv": CSV},
        {"train": "d/a.csv"},
        {"train": "d"},
    ),
    (
        "Set data.eval or eval_share",
        {"evaluation": {"metric": "eval/reward"}},
        {"eval": ROWS},
        {"eval_share": 2},
    ),
]

QUICK = [*OF_CHAT_TEMPLATES, *OF_SCORED_COMPLETIONS]
CASES = [
    *OF_FILES,
    *OF_SOURCES,
    *OF_STREAMS,
    *OF_PROMPTS,
    *OF_CHAT_TEMPLATES,
    *OF_SCORED_COMPLETIONS,
    *OF_CONFIGS,
]


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if callable(content):
        content(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def start(settings, capsys, tmp_path):
    """Makes a Trainer of an input in a folder of its own. Gives the refusal and the warnings."""
    folders = (tmp_path / str(number) for number in count())

    def start(given):
        keys = settings | {"data": dict(settings["data"])}
        (folder := next(folders)).mkdir()
        with chdir(folder):
            for name, value in given.items():
                table = keys["data"] if name in DataConfig.model_fields else keys
                if value is None:
                    table.pop(name, None)
                elif "." in name:
                    write(Path(name), value)
                elif name not in ("config", "then"):
                    table[name] = value
            capsys.readouterr()
            try:
                umbel.Trainer(
                    load_config(given["config"], keys=keys) if "config" in given else keys
                )
                refusal = ""
            except InputError as error:
                refusal = str(error)
        warnings = "".join(capsys.readouterr()).split("warning: ")[1:]
        return refusal, [" ".join(each.split()) for each in warnings]

    return start


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case, id=case[0], marks=[] if any(case is each for each in QUICK) else pytest.mark.slow
        )
        for case in CASES
    ],
)
def test_the_advice_leads_to_a_start_with_no_warning(start, case):
    """But for the one that a way expects, in `then`."""
    words, wrong, *ways = case
    refusal, warnings = start(wrong)
    said = " ".join([refusal, *warnings])
    assert all(part in said for part in words.split(" ... ")), said
    for way in ways:
        refusal, warnings = start(wrong | way)
        assert (refusal, len(warnings)) == ("", "then" in way), (way, warnings)
        assert all(way["then"] in warning for warning in warnings), warnings


@pytest.mark.slow
def test_a_generator_that_runs_out_lasts_for_fewer_steps(settings):
    def keys():
        return settings | {
            "data": {"train": ({"prompt": f"q{n}"} for n in range(4)), "buffer_rows": 2}
        }

    with pytest.raises(InputError, match="Lower steps"):
        umbel.train(keys(), steps=3)
    assert len(umbel.train(keys(), steps=2, output="b").metrics) == 2


@pytest.mark.slow
def test_a_streams_later_row_without_a_column_is_filled_in_or_dropped(settings, capsys):
    def skipped(late, **data):
        data |= {"train": stream(*ROWS, late, *ROWS), "buffer_rows": 2, "shuffle": False}
        return umbel.train(settings | {"data": data}, overwrite=True).metrics[-1]["skipped_rows"]

    assert skipped({"answer": 9}) == 1
    assert "no column 'prompt' (found ['answer']). Fill it in" in capsys.readouterr().out
    assert skipped(ROW) == 0
    assert skipped({"answer": 9}, transform=lambda row: row if "prompt" in row else None) == 0


def test_tmpdir_moves_the_rows_temporary_copy(start, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert "Set the environment variable TMPDIR" in start(file("a.csv", CSV))[0]
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)  # as in a new process
    assert start(file("a.csv", CSV)) == ("", [])
    assert tempfile.tempdir == str(tmp_path)


@pytest.mark.slow
def test_a_data_set_with_no_room_for_its_copy_can_be_streamed(start, monkeypatch):
    def full(*_args, **_keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(datasets.arrow_writer.ArrowWriter, "write_table", full)
    assert "data.train.streaming = true" in start(HUB_LIKE | source("set", config="a"))[0]
    assert start(HUB_LIKE | source("set", config="a", streaming=True)) == ("", [])
