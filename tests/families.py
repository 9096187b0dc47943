"""Hold a model, loaded by path and run on the plan that umbel chooses, to its own forward pass."""

import copy
import random
from contextlib import contextmanager

import peft
import torch

from tests.test_gradients import assert_same_gradient, samples_of, umbel_gradient
from tests.tiny import VOCABULARY, make_prompt, make_tokenizer
from umbel.config import load_config
from umbel.groups import ScoredGroup
from umbel.model.comparison import own_logprobs
from umbel.model.merging import merged
from umbel.model.saving import save_network
from umbel.model.towers import tower_parameters
from umbel.runtime.loaded import adapter_for, loaded
from umbel.sampling.engine import Request

_SCORES = 1.0, 0.0
TOLERANCE = 2e-3  # of a log-prob, and of a gradient as a share of it


def check_full_training(folder):
    """Returns the line that says which path it took."""
    with _loaded(folder) as (model, sampling):
        _check_step(model, sampling)
        _check_towers(model.network.model)
        return model.path


def check_lora(folder, kind, **lora):
    """`kind` is the class that a user would load it with. Returns what LoRA left out."""
    with _loaded(folder, lora=lora) as (model, sampling):
        network = model.network
        torch.manual_seed(1)
        for parameter in network.trained().values():  # a new adapter adds nothing, right or wrong
            parameter.data += 0.03 * torch.randn_like(parameter)
        gradients = _check_step(model, sampling)
        idle = [n for n, g in gradients.items() if not g.any() and "expert" not in n]
        assert not idle, f"an adapter does nothing: {idle[0]}"

        save_network(network, make_tokenizer(), lambda tensor: tensor, folder / "adapter")
        expected = logits_of(network.model)
        stock = peft.PeftModel.from_pretrained(kind.from_pretrained(folder), folder / "adapter")
        _assert_close(logits_of(stock.eval()), expected, "the adapter through stock PEFT")
        _assert_close(logits_of(merged(network)), expected, "the merged model")
        return network.left_out


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.arange(3, 23)[None], use_cache=False).logits[0].log_softmax(-1)


@contextmanager
def _loaded(folder, **keys):
    tokenizer, sampling = make_tokenizer(), {"max_tokens": 11}
    keys |= {"model": str(folder), "data": {"train": []}, "sampling": sampling}
    config = load_config(keys | {"device": "cpu", "dtype": "float32"})
    with loaded(config, tokenizer, adapter_for(config, print), print, reuse_bytes=1e9) as model:
        yield model, config.sampling


def _check_step(model, sampling):
    """Prompts share a root. They end before, at and far past a window of 8 tokens."""
    draw = random.Random(0)
    ids = [draw.randrange(3, VOCABULARY) for _ in range(40)]
    prompts = ids[:3] + ids[30:32], ids[:3] + ids[32:37], ids[:21]
    requests = [Request(make_prompt(each), 2, (n,), trains=True) for n, each in enumerate(prompts)]
    groups = [
        ScoredGroup(group.prompt, group.completions, _SCORES, _SCORES, {})
        for group in model.engine.sample(requests, sampling)
    ]
    samples, own = samples_of(groups), model.network.model
    expected, gradients = _own_step(own, samples)
    sampled = [n for group in groups for each in group.completions for n in each.sampler_logprobs]
    _assert_close(torch.tensor(sampled), expected, "the sampler's log-probs")
    # The first update may reuse the sampler's activations. The second is cut up, and cannot.
    assert_same_gradient(_gradient(model, groups), gradients, TOLERANCE)
    model.policy.speedups.give_up()
    found = _gradient(model, groups, pack_tokens=60, gradient_checkpointing=True)
    assert_same_gradient(found, gradients, TOLERANCE)
    _assert_close(torch.cat(model.policy.logprobs(samples, 1.0)), expected, "the log-probs")
    return gradients


def _gradient(model, groups, **memory):
    found = umbel_gradient(model.policy, groups, **memory)
    return {name: 0 if each is None else each.clone() for name, each in found.items()}


def _own_step(model, samples):
    """Each row alone. Of two completions scored 1 and 0, the advantages are +-0.5 / deviation."""
    logprobs = [own_logprobs(model, [sample], 1.0) for sample in samples]
    advantage = 0.5 / (0.5**0.5 + 1e-4)
    signed = [(-1) ** n * each.sum() for n, each in enumerate(logprobs)]
    loss = -advantage * sum(signed) / sum(map(len, logprobs))
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return torch.cat(logprobs).detach(), dict(zip(trained, gradients, strict=True))


def _check_towers(model):
    """What is frozen as a tower has no say in a text's logits."""
    twin = copy.deepcopy(model) if tower_parameters(model) else None
    for name, parameter in tower_parameters(twin).items() if twin else ():
        assert not parameter.requires_grad, name
        parameter.add_(1)
    assert twin is None or torch.equal(logits_of(twin), logits_of(model)), "text reaches a tower"


def _assert_close(found, expected, what):
    gap = (found - expected).abs().max()
    assert gap < TOLERANCE, f"{what}: off by {gap:.2g}"
