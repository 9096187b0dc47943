"""Lazy tensors against ordinary ones, and what is built on them: loading, merging and saving."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import umbel
from tests.families import logits_of
from tests.tiny import ARCHITECTURES, make_model, make_tokenizer
from umbel.config import load_config
from umbel.model import saving
from umbel.model.lazy import LazyTensor, lazy, lazy_file, values_of
from umbel.model.merging import merged
from umbel.model.network import Network
from umbel.runtime.loaded import adapter_for, loaded, network_for
from umbel.training.resuming import model_fingerprint

OPERATIONS = [
    lambda t: t.T,
    lambda t: t[1:],
    lambda t: t[::2],
    lambda t: t[-2:],
    lambda t: t[:, 1:],
    lambda t: t[None][0],
    lambda t: t.double(),
    lambda t: t.bfloat16().float(),
    lambda t: t.contiguous(),
    lambda t: t.reshape(t.shape[::-1]),
    lambda t: t.chunk(2)[-1],
    lambda t: torch.cat([t, t[:1], t]),
    lambda t: torch.cat([t, t], -1),
    lambda t: torch.stack([t[:, :1].expand(t.shape), t])[-1],
    lambda t: torch.stack([t, t], 1).flatten(1),
]
USUAL = "llama", "gpt2", "mixtral"


def noting(values, reads):
    def read(rows):
        reads.append(values[rows].numel())
        return values[rows]

    return lazy(values, read)


def test_views_casts_and_joins_read_nothing_and_give_what_ordinary_ones_do():
    for seed in range(300):
        draw, reads = random.Random(seed), []
        expected = torch.randn(7, 6, generator=torch.Generator().manual_seed(seed))
        found = noting(expected, reads)
        for operation in draw.choices(OPERATIONS, k=4):
            if expected.numel():
                expected, found = operation(expected), operation(found)
        assert isinstance(found, LazyTensor) and not reads, seed
        torch.testing.assert_close(values_of(found), expected, rtol=0, atol=0)


def test_rows_of_fused_and_cast_tensors_are_read_alone():
    experts, reads = torch.randn(8, 2, 3, 5), []
    halves = [torch.stack([noting(each[half], reads) for each in experts]) for half in (0, 1)]
    found = values_of(torch.cat(halves, 1).double()[2:4])
    assert torch.equal(found, experts.flatten(1, 2).double()[2:4])
    assert sum(reads) == found.numel()


def test_a_write_reaches_its_views_but_neither_earlier_copies_nor_the_file():
    save_file({"w": torch.ones(3, 2)}, "w.safetensors")
    weight = torch.nn.Parameter(lazy_file("w.safetensors")["w"])
    view, before = weight.data.T, copy.deepcopy(weight)
    weight.data[1] += 1
    between = weight.data.clone()
    weight.data[2] = 5
    assert view.sum(0).tolist() == [2, 4, 10] and (before.sum(), between.sum()) == (6, 8)
    weight.data = torch.zeros(1, 4, dtype=torch.float64)
    assert (weight + 1).tolist() == [[1] * 4] and weight.dtype == torch.float64
    assert view.sum() == 16 and load_file("w.safetensors")["w"].sum() == 6


def test_the_backward_pass_reads_a_weight_again_and_gives_the_same_gradients():
    values, reads, inputs = torch.randn(4, 3), [], torch.randn(5, 3, requires_grad=True)
    found = []
    for weight in map(torch.nn.Parameter, (values, noting(values, reads))):
        loss = torch.nn.functional.linear(inputs, weight).square().sum()
        found.append(torch.autograd.grad(loss, [inputs, weight]))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert reads == [12, 12]


def stored(name, **keys):
    """In half precision, so that loading has to cast it."""
    make_model(name, torch.bfloat16).save_pretrained("model")
    keys |= {"model": "model", "data": {"train": []}, "sampling": {"max_tokens": 11}}
    return load_config(keys | {"device": "cpu", "dtype": "float32"})


def architectures():
    return [pytest.param(n, marks=[pytest.mark.slow] * (n not in USUAL)) for n in ARCHITECTURES]


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("name", architectures())
def test_a_model_that_is_loaded_to_be_sharded_stays_unread_and_gets_the_same_plan(name, lora):
    config, found = stored(name, lora=lora), []
    for options in ({}, {"device": torch.device("cpu")}):
        given = config, make_tokenizer(), adapter_for(config, print), print
        with loaded(*given, decodes=False, **options) as model:
            own = dict(model.network.model.named_parameters())
            values = {key: values_of(each).detach().clone() for key, each in own.items()}
            found.append((model.summary, model_fingerprint(model.network, True), values))
    assert found[0][:2] == found[1][:2]
    torch.testing.assert_close(found[0][2], found[1][2], rtol=0, atol=0)
    matrices = [each for key, each in own.items() if each.ndim > 1 and "lora" not in key]
    assert all(isinstance(each, LazyTensor) and not each._storage.is_held for each in matrices)


@pytest.mark.parametrize(
    ("name", "lora", "is_tied"),
    [
        ("llama", {}, True),
        ("llama", {"dora": True, "modules_to_save": ["lm_head"]}, False),
        ("llama", {"targets": ["embed_tokens", "q_proj"]}, False),
        ("llama", {"options": {"trainable_token_indices": [4, 5]}}, True),
        ("llama", {"options": {"init_lora_weights": "pissa"}, "rank": 2}, True),
        ("qwen2", {"options": {"lora_bias": True}, "targets": ["q_proj"]}, False),
        ("gpt2", {}, True),
        ("mixtral", {}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_lazy_merge_gives_the_weights_of_an_ordinary_one(name, lora, is_tied):
    config, found = stored(name, lora=lora), []
    for lazily in (False, True):
        with network_for(config, adapter_for(config, print), print, lazily=lazily) as network:
            torch.manual_seed(0)
            for parameter in network.trained().values():
                parameter.data += 0.03 * torch.randn(parameter.shape)
            model = merged(network)
            assert model.config.tie_word_embeddings == is_tied
            saving.save_network(Network(model), None, lambda each: each, Path(str(lazily)))
            found.append(load_file(f"{lazily}/model.safetensors"))
    torch.testing.assert_close(*found, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", architectures())
def test_pieces_hold_what_transformers_writes_at_once(name, monkeypatch):
    (model := make_model(name).eval()).save_pretrained("whole")
    monkeypatch.setattr(saving, "PIECE_BYTES", 1)
    asked = []

    def values(tensor):
        asked.append(len(list(Path("pieces").glob("*.piece"))))
        return tensor

    saving.save_network(Network(model), None, values, Path("pieces"))
    files = sorted(Path("pieces").glob("*.safetensors"))
    assert sorted({*asked}) == list(range(len(files))) and len(files) > 2  # each is read in turn
    found = {key: each for file in files for key, each in load_file(file).items()}
    torch.testing.assert_close(found, load_file("whole/model.safetensors"), rtol=0, atol=0)
    assert torch.equal(logits_of(AutoModelForCausalLM.from_pretrained("pieces")), logits_of(model))

    monkeypatch.setattr(saving, "PIECE_BYTES", 2**40)
    saving.save_network(Network(model), None, lambda each: each, Path("pieces"))
    assert [file.name for file in Path("pieces").glob("model*")] == ["model.safetensors"]


def test_a_run_that_was_saved_in_pieces_is_exported_and_trained_further(settings, monkeypatch):
    monkeypatch.setattr(saving, "PIECE_BYTES", 1)
    run = umbel.train(settings)
    index = json.loads((run.path / "final/model.safetensors.index.json").read_text())
    assert len({*index["weight_map"].values()}) > 2
    final, exported = map(
        AutoModelForCausalLM.from_pretrained, (run.path / "final", run.export("exported"))
    )
    assert torch.equal(logits_of(final), logits_of(exported))
    assert umbel.train(settings, model=str(run.path), output="next").metrics[0]["grad_norm"] > 0
