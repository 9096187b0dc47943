"""TRL itself, given the same completions and rewards, must arrive at the same gradient."""

import pytest
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests.test_gradients import assert_same_gradient, umbel_gradient
from tests.tiny import EOS, make_model, make_policy, make_scored_group, make_tokenizer

PROMPTS = ["shared start, one", "shared start, and another"]
COMPLETIONS = [[9, 8, EOS], [7, EOS], [6] * 6, [5, 4, 3, EOS], [EOS], [20, 21, EOS]]
SCORES = [1.0, None, 0.0, 0.3, 0.9, 0.1]


@pytest.mark.filterwarnings("ignore")
def test_the_dapo_gradient_is_trls():
    model, tokenizer, expected = make_model(), make_tokenizer(), {}

    class Catch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            expected.update({name: p.grad.clone() for name, p in model.named_parameters()})

    def rollout(prompts, trainer):
        ids = tokenizer(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": COMPLETIONS, "logprobs": None}

    config = GRPOConfig(
        "trl",
        max_steps=1,
        per_device_train_batch_size=6,
        num_generations=3,
        max_completion_length=6,
        temperature=0.8,
        epsilon_high=0.28,
        max_grad_norm=0,
        shuffle_dataset=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
    )
    GRPOTrainer(
        model,
        lambda completions, **kwargs: SCORES,
        config,
        Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
        callbacks=[Catch()],
        rollout_func=rollout,
    ).train()

    groups = [
        make_scored_group(ids, COMPLETIONS[3 * n : 3 * n + 3], SCORES[3 * n : 3 * n + 3])
        for n, ids in enumerate(tokenizer(PROMPTS)["input_ids"])
    ]
    policy, _ = make_policy(make_model(), temperature=0.8)
    assert_same_gradient(umbel_gradient(policy, groups), expected)
