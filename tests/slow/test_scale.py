"""A million rows cost little more than a thousand."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

FIRST_STEP = """
import sys, time, umbel
start = time.perf_counter()
umbel.train(model=sys.argv[1], data={"train": sys.argv[2], "prompt": "{question}"}, steps=1,
            rewards=["number"], sampling={"max_tokens": 4, "prompts": 1})
# Not getrusage, whose peak starts from the parent's.
kilobytes = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(time.perf_counter() - start, int(kilobytes) * 1024 / 1e9)
"""


def write(path, count):
    """Rows of GSM8K's size, about 500 characters."""
    rows = (
        {"question": f"{n} " + "words " * 35, "answer": "steps " * 50 + f"#### {n}"}
        for n in range(count)
    )
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            file.write(json.dumps(list(rows)))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_million_rows_take_under_a_gigabyte_more(suffix, model_folder):
    path, costs = Path(f"rows.{suffix}"), []
    for count in (1000, 1_000_000):
        write(path, count)
        line = [sys.executable, "-c", FIRST_STEP, model_folder, path]
        costs.append(list(map(float, subprocess.check_output(line).splitlines()[-1].split())))
    path.unlink()
    seconds, gigabytes = (large - small for small, large in zip(*costs, strict=True))
    print(f"{suffix}: {seconds:.1f} s and {gigabytes:.2f} GB more")
    assert gigabytes < 1
