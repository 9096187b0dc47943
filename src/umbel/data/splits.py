"""The training and held-out rows, ready to become prompts."""

from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import takewhile
from typing import Any

import numpy as np

from umbel.config.data import DataConfig
from umbel.config.environment import EnvironmentConfig
from umbel.data.loading import SourceLoader
from umbel.data.mixture import MixedRows
from umbel.data.readers.folders import named_paths
from umbel.data.rows import Read, Rows, in_order
from umbel.data.source import Source
from umbel.data.streams import Blocks, StreamRows
from umbel.data.views import JoinedRows, SelectedRows
from umbel.errors import InputError
from umbel.system.randomness import Stream, keyed

_Parts = list[tuple[Source, Rows | Read]]


def load_splits(
    config: DataConfig,
    seed: int,
    reward_columns: Collection[str],
    tokenizer: Callable[[], Any],
    note: Callable[[str], None],
    held_out_only: bool = False,
    most_held_out: int = 1,
    environment: EnvironmentConfig | None = None,
    supervised: bool = False,
) -> dict[str, Rows]:
    """`train`, and `eval` if there is one. A held-out stream gives its first `most_held_out`."""
    note = cache(note)  # a stream meets the same things in every block and epoch
    configs = {name: config.sources(name) for name in ("train", "eval")}
    own_transforms = (each.transform for listed in configs.values() for each in listed.values())
    if config.workers and not (config.transform or any(own_transforms) or held_out_only):
        raise InputError("data.workers: it runs data.transform, which is not set. Remove it.")

    def opened(name: str) -> _Parts:
        held_out_paths = named_paths([*configs["eval"].values()]) if name == "train" else ()
        listed = named_paths([*configs["train"].values(), *configs["eval"].values()])
        parts, loader = [], SourceLoader(note, tokenizer, held_out_paths, listed)
        for key, each in configs[name].items():
            source = Source(
                each, key, config, reward_columns, tokenizer, note, environment, supervised
            )
            if rows := loader.open(each, key, source.wanted):
                parts.append((source, rows))
        return parts

    splits = {}
    if configs["train"] and (config.eval_share or not held_out_only):
        if not (parts := opened("train")):
            raise InputError("data.train: no source is left to train on. Name a local file.")
        splits = (_mixed if config.is_mixture else _split)(parts, config, seed)
    if (parts := opened("eval")) and config.is_mixture:
        splits["eval"] = MixedRows([_held_out([part], most_held_out) for part in parts])
    elif parts:
        splits["eval"] = _held_out(parts, most_held_out)
    return {name: rows for name, rows in splits.items() if name == "eval" or not held_out_only}


def _split(parts: _Parts, config: DataConfig, seed: int) -> dict[str, Rows]:
    return _streamed(parts, config) if _has_stream(parts) else _whole(parts, config, seed)


def _mixed(parts: _Parts, config: DataConfig, seed: int) -> dict[str, Rows]:
    """Each source is split by itself. A number of held-out rows is divided evenly among them."""
    share, by_source = config.eval_share or 0, []
    for number, part in enumerate(parts):
        own = share if share < 1 else max(1, (int(share) + number) // len(parts))
        by_source.append(_split([part], config.model_copy(update={"eval_share": own}), seed))
    return {name: MixedRows([each[name] for each in by_source]) for name in by_source[0]}


def _whole(parts: _Parts, config: DataConfig, seed: int) -> dict[str, Rows]:
    key = parts[0][0].key if config.is_mixture else "data.train"
    rows, share = _joined(parts, key), config.eval_share
    if not share:
        return {"train": rows}
    count = int(share) if share >= 1 else max(1, round(share * len(rows)))
    if count >= len(rows):
        whose = f" of {key}" * config.is_mixture
        raise InputError(
            f"data.eval_share: {share:g} of {len(rows)} rows{whose} leaves none to train on. "
            "Lower it."
        )
    order = keyed(seed, Stream.SPLIT).permutation(len(rows))
    indices = {"train": order[count:], "eval": order[:count]}
    return {name: SelectedRows(rows, np.sort(each)) for name, each in indices.items()}


def _streamed(parts: _Parts, config: DataConfig) -> dict[str, Rows]:
    if 0 < (share := config.eval_share or 0) < 1:
        raise InputError(
            "data.eval_share: a stream's length is unknown, so it has no share. Give a number of "
            "rows, such as 100: its first ones are then held out."
        )
    blocks = Blocks(_as_streams(parts), "data.train", config.buffer_rows, int(share))
    later = iter(blocks)
    first, held_out = next(later, None), blocks.held_out()
    if first is None:
        left = " after data.eval_share's. Lower that" if held_out else ". Pass a fresh one"
        raise InputError(f"data.train: the stream has no rows{left}.")
    rows: dict[str, Rows] = {"train": StreamRows(first, later)}
    return rows | ({"eval": held_out} if held_out else {})


def _held_out(parts: _Parts, most: int) -> Rows:
    if not _has_stream(parts):
        return _joined(parts, "data.eval")
    kept: list[Rows] = []
    blocks = Blocks(_as_streams(parts), "data.eval", most, 0)
    for block in takewhile(lambda block: block.epoch == 0, blocks):
        kept.append(block.rows)
        if sum(map(len, kept)) >= most:
            break
    if not kept:
        raise InputError("data.eval: the stream has no rows. Pass a fresh one.")
    return SelectedRows(rows := JoinedRows(kept), range(min(most, len(rows))))


def _joined(parts: _Parts, key: str) -> Rows:
    prepared = [source.prepare(rows) for source, rows in parts if isinstance(rows, Rows)]
    if not any(prepared):
        raise InputError(f"data.transform: it returned None for all of {key}. Return the row.")
    return JoinedRows([*filter(None, prepared)])


def _has_stream(parts: _Parts) -> bool:
    return not all(isinstance(rows, Rows) for _, rows in parts)


def _as_streams(parts: _Parts) -> list[tuple[Source, Read]]:
    return [(s, partial(in_order, rows) if isinstance(rows, Rows) else rows) for s, rows in parts]
