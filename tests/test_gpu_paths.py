"""What can be checked of the GPU's code without one: its indexing, its shapes, and that decoding
never asks the device for a value."""

from itertools import pairwise

import pytest
import torch

from tests.test_gradients import (
    assert_same_gradient,
    awkward_groups,
    members_of,
    obvious_gradient,
    umbel_gradient,
)
from tests.test_sampling import (
    PROMPTS,
    assert_logprobs_are_the_models_own,
    ending_often,
    ids_of,
    sample,
)
from tests.tiny import make_model, make_policy, make_prompt, make_tokenizer
from umbel.config.schema import SamplingConfig
from umbel.config.training import MemoryConfig
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.model import kernels, varlen
from umbel.model.network import Network
from umbel.model.packing import tree_pack
from umbel.model.policy import Policy
from umbel.sampling import builtin
from umbel.sampling.drafts import Drafts
from umbel.sampling.engine import Request
from umbel.training import sizing


def each_run(queries, keys):
    assert queries.bounds.dtype == keys.bounds.dtype == torch.int32
    spans = [[slice(*span) for span in pairwise(runs.bounds.tolist())] for runs in (queries, keys)]
    for runs, found in zip((queries, keys), spans, strict=True):
        assert min(s.stop - s.start for s in found) > 0
        assert max(s.stop - s.start for s in found) == runs.longest
    return zip(*spans, strict=True)


def by_head(tensor, heads):
    return tensor.repeat_interleave(heads // tensor.shape[1], 1).transpose(0, 1)[None]


def slow_flash(query, key, value, queries, keys, causal, scale):
    """The flash kernel's twin, a sequence at a time."""
    found = [
        kernels.portable_attend(
            *(by_head(t, query.shape[1]) for t in (query[q], key[k], value[k])), scale, causal
        )
        for q, k in each_run(queries, keys)
    ]
    output, logsumexp = (torch.cat(kind, 2)[0] for kind in zip(*found, strict=True))
    return output.transpose(0, 1), logsumexp


def slow_flash_backward(grad, query, key, value, output, logsumexp, queries, keys, causal, scale):
    found = [
        kernels.portable_attend_backward(
            *(by_head(t, query.shape[1]) for t in (grad[q], query[q], key[k], value[k], output[q])),
            *(logsumexp[None, :, q], scale, causal),
        )
        for q, k in each_run(queries, keys)
    ]
    grads = [torch.cat(kind, 2)[0].transpose(0, 1) for kind in zip(*found, strict=True)]
    return grads[0], *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in grads[1:])


@pytest.fixture
def flash_twin(monkeypatch, without_c_kernels):
    calls = []
    monkeypatch.setattr(varlen, "_distrusted", set())
    monkeypatch.setattr(varlen, "_has_flash", lambda device: True)
    monkeypatch.setattr(varlen, "applies", lambda query, value: varlen.is_in_use(query.device))
    monkeypatch.setattr(varlen, "flash", lambda *args: calls.append(1) or slow_flash(*args))
    monkeypatch.setattr(varlen, "flash_backward", slow_flash_backward)
    return calls


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_all_segments_at_once_give_the_models_own_gradient_and_samples(flash_twin, name):
    model, groups = make_model(name), awkward_groups()
    policy, path = make_policy(model)
    assert path.summary.startswith("fast path")
    assert "portable" not in path.summary
    expected = obvious_gradient(model, groups)
    for budget in (1, 22, 45, 1000):
        flash_twin.clear()
        assert_same_gradient(umbel_gradient(policy, groups, pack_tokens=budget), expected)
    assert len(flash_twin) == 2 * len(policy.layers)
    assert_logprobs_are_the_models_own(model, sample(model))


def test_a_wrong_backward_kernel_is_caught_at_start_up_and_replaced(flash_twin, monkeypatch):
    monkeypatch.setattr(
        varlen, "flash_backward", lambda *a: [g / 2 for g in slow_flash_backward(*a)]
    )
    model, groups = make_model(), awkward_groups()
    policy, path = make_policy(model)
    assert "attention is portable" in path.summary
    assert_same_gradient(umbel_gradient(policy, groups), obvious_gradient(model, groups))


def test_the_real_kernels_take_these_shapes_on_the_meta_device(monkeypatch):
    monkeypatch.setattr(varlen, "_has_flash", lambda device: True)
    pack = tree_pack(members_of(awkward_groups()))
    query, key, value = (
        torch.empty(
            1, heads, pack.tokens, 64, device="meta", dtype=torch.bfloat16, requires_grad=True
        )
        for heads in (6, 2, 2)
    )
    assert pack.tree.plan(query, value)
    output = pack.tree.attend(query, key, value, 0.1)
    output.sum().backward()
    assert (output.shape, output.dtype) == (query.shape, torch.bfloat16)
    assert all(each.grad.shape == each.shape for each in (query, key, value))


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5, "top_p": 0.9, "stop": ["a"]}])
@pytest.mark.parametrize("rows", [2, 64])
def test_bursts_give_the_tokens_that_single_steps_do(monkeypatch, rows, settings):
    model = ending_often(make_model())
    expected = ids_of(sample(model, rows=rows, max_tokens=20, **settings))
    monkeypatch.setattr(builtin, "burst_tokens", lambda device: 7)
    found = sample(model, rows=rows, max_tokens=20, **settings)
    assert ids_of(found) == expected
    assert_logprobs_are_the_models_own(model, found)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_a_burst_runs_on_a_device_that_has_no_values_to_give(name):
    policy, device = Policy(make_model(name).to("meta")), torch.device("meta")
    settings = SamplingConfig(max_tokens=40, top_p=0.9, top_k=50, min_p=0.1, repetition_penalty=1.1)
    requests = [Request(make_prompt(ids), 3, (0,), greedy=1) for ids in PROMPTS]
    drafts = Drafts(requests, settings, make_tokenizer(), {1})
    batch = builtin._Batch(policy, drafts.all, 8, 40, None)
    batch.refill()
    burst = drafts.burst(batch.active, builtin.burst_tokens(device), device)
    batch.decode(burst)
    assert (burst.length, burst.last_ids.shape) == (16, (8,))


def test_off_a_cpu_packs_are_sized_once_from_the_free_memory(monkeypatch):
    model = make_model().to("meta")
    weights = Replicas(World(), Network(model), Policy(model))
    token_bytes, budgets = 2 * 30 * 32 * 4, []
    for tokens in (10, 20_000, 10**9):
        monkeypatch.setattr(sizing, "free_bytes", lambda device, t=tokens: t * token_bytes)
        budgets.append((first := sizing.Sizing(MemoryConfig(), weights)).budget([5]))
    assert budgets == [2048, 8192, 32768]
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 0)
    (resumed := sizing.Sizing(MemoryConfig(), weights)).load_state_dict(first.state_dict())
    assert first.budget([5]) == resumed.budget([5]) == 32768
