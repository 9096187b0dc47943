"""The arithmetic that a step cannot do without."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workloads import Workload
from umbel.model.packing import Ids, rooted_tokens


def necessary_flops(
    model: str, workload: Workload, prompts: list[Ids], completion_tokens: float
) -> float:
    """The products with the model's weights, for one step's `prompts`.

    Each token goes forward once, and once more through a reference. Where its group is not flat it
    goes backward too, for the inputs' gradient and that of any weights that train. A second forward
    pass is not necessary, and attention and adapters are not counted.
    """
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    head = network.get_output_embeddings().weight.numel()
    body = sum(m.weight.numel() for m in network.modules() if type(m) is torch.nn.Linear) - head

    def one_pass(prompts: list[Ids], completion_tokens: float) -> float:
        return 2 * (body * rooted_tokens(prompts) + (body + head) * completion_tokens)

    moving = prompts[::2] if workload.half_flat else prompts
    forward = one_pass(prompts, completion_tokens) * (2 if workload.beta else 1)
    backward = one_pass(moving, completion_tokens * len(moving) / len(prompts))
    return forward + backward * (1 if workload.lora_rank else 2)
