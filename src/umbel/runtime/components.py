"""Build the components that the training loop drives."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from umbel.config import Config
from umbel.distributed.disks import ranks_without
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.errors import InputError
from umbel.evaluation.evaluators import OfflineEvaluator, OnlineEvaluator, TargetEvaluator
from umbel.evaluation.forgetting import TextLoss
from umbel.evaluation.heldout import Evaluator, HeldOut
from umbel.model.hardware import choose_device, choose_dtype, dtype_name
from umbel.rollouts.distributed import DistributedEngine
from umbel.rollouts.lagged import LaggedSource
from umbel.rollouts.rollout import Rollout
from umbel.rollouts.source import OfflineSource, OnlineSource, RolloutSource
from umbel.runtime.fast_path.candidates import activation_cache_bytes
from umbel.runtime.fitting import require_fit
from umbel.runtime.inputs import Inputs, TrainingInputs
from umbel.runtime.loaded import LoadedModel, Resumed, device_for, loaded
from umbel.sampling.engine import SharedEngine
from umbel.sampling.vllm.choosing import TOWER_ADAPTER, may_transfer, require_seen_folder
from umbel.sampling.vllm.engine import VllmEngine
from umbel.store.checkpoints import Checkpoint
from umbel.system.allocator import memory_kept
from umbel.training.gradient import Gradient
from umbel.training.micro_batching import MicroBatchPlanner
from umbel.training.optimizer import Optimizer
from umbel.training.resuming import model_fingerprint
from umbel.training.update import Updater


class Components:
    """The model, the optimizer, the rollout source and the evaluation. They live until `stack`
    closes. `folder` and `run_id` say where vLLM's weights are written, and under which names."""

    def __init__(
        self,
        config: Config,
        inputs: TrainingInputs,
        world: World,
        stack: ExitStack,
        folder: Path,
        run_id: str,
        resumed: Checkpoint | None = None,
    ) -> None:
        self.shares_folder = _check_disks(config, world, folder)
        self.model = model = _load(config, inputs, world, stack, resumed)
        self.fingerprint = model_fingerprint(model.network, isinstance(config.model.path, str))
        self.weights = weights = _distribute(config, model, world, stack)
        # glibc would find no use for what is freed of each layer that FSDP gathers.
        if weights.policy.plan.keep_memory and not weights.sharded:
            stack.enter_context(memory_kept())
        updates = inputs.steps * config.objective.updates_per_step
        self.optimizer = Optimizer(weights, config.optimizer, updates)
        self.updater = Updater(
            weights, self.optimizer, config.objective, config.memory, inputs.own_loss
        )
        engine: SharedEngine = DistributedEngine(model.engine, weights)
        if config.uses_vllm:
            if (
                model.sees
                and model.network.adapted
                and (tower := model.policy.tower)
                and tower.trains
            ):
                raise InputError(TOWER_ADAPTER)
            engine = VllmEngine(
                config, weights, inputs.tokenizer, lambda: self.optimizer.updates, folder, run_id
            )
            stack.enter_context(closing(engine)).start()
        rollout = inputs.rollout(engine, weights)
        self.online: OnlineSource | None = None
        self.source: RolloutSource
        if config.trains_on_samples:
            given = inputs.prompts, rollout, inputs.scorer, config, inputs.curriculum
            self.source = self.online = OnlineSource(*given)
        else:
            self.source = OfflineSource(inputs.prompts, inputs.reader, config)
        if self.online and isinstance(engine, VllmEngine) and config.sampling.lag:
            alone = partial(inputs.rollout, weights=weights, world=World(world.warn))
            self.source = LaggedSource(self.online, engine, alone, world)
        self.held_out = held_out_for(config, inputs, rollout, weights) if inputs.held_out else None
        self.text_loss = TextLoss(weights.policy, inputs.text, config.diagnosis.text_every)

    def state_dict(self) -> dict[str, Any]:
        """All but the optimizer, whose state goes with its tensors."""
        return {
            "source": self.source.state_dict(),
            "updater": self.updater.state_dict(),
            "held_out": self.held_out and self.held_out.state_dict(),
            "text_loss": self.text_loss.first,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        self.updater.load_state_dict(state["updater"])
        if self.held_out:
            self.held_out.load_state_dict(state["held_out"])


def held_out_for(config: Config, inputs: Inputs, rollout: Rollout, weights: Replicas) -> HeldOut:
    evaluator: Evaluator = OnlineEvaluator(rollout, inputs.scorer, config)
    if not config.trains_on_samples:
        # A planner of its own, so that evaluating never changes how training is cut up.
        planner = MicroBatchPlanner(config.memory, weights)
        gradient = Gradient(weights, None, config.objective, planner)
        if config.supervised:
            evaluator = TargetEvaluator(
                inputs.reader, gradient, evaluator if config.samples else None
            )
        else:
            evaluator = OfflineEvaluator(inputs.reader, gradient, config.objective)
    return HeldOut(inputs.held_out, evaluator, config, weights.world.warn)


def _uses_fsdp(config: Config, world: World) -> bool:
    return config.distributed.strategy == "fsdp" and world.size > 1


def _check_disks(config: Config, world: World, folder: Path) -> bool:
    """Whether all processes see the run's folder."""
    if (apart := ranks_without(world, folder)) and _uses_fsdp(config, world):
        world.warn(
            f"Process {apart[0]} does not see {folder}, so rank 0 gathers each checkpoint and "
            "writes it alone, which is slower. Put output on a disk that all machines share."
        )
    device = choose_device(world.device if world.size > 1 else config.device)
    if config.uses_vllm and not may_transfer(config, device, world.size):
        require_seen_folder(config, world, folder)
    return not apart


def _load(
    config: Config,
    inputs: TrainingInputs,
    world: World,
    stack: ExitStack,
    resumed: Checkpoint | None,
) -> LoadedModel:
    if world.size > 1:
        config = config.model_copy(update={"device": world.device})
    device = device_for(config)
    if config.memory.check_fit:
        world.together(lambda: require_fit(config, inputs.adapter, world, device))
    options: dict[str, Any] = {"decodes": config.uses_own_sampler}
    if not _uses_fsdp(config, world):
        reuse_bytes = activation_cache_bytes(config.memory, world.local_size)
        options["reuse_bytes"] = 0 if config.supervised else reuse_bytes
    elif isinstance(config.model.path, str) and not config.uses_own_sampler:
        options["device"] = device  # only shards go there
        dtype = dtype_name(choose_dtype(config.dtype, device))
        config = config.model_copy(update={"device": "cpu", "dtype": dtype})
    held: list[LoadedModel] = []
    ready = loaded(
        config,
        inputs.tokenizer,
        inputs.adapter,
        world.warn,
        resumed=world.on_main(
            lambda: Resumed.of(resumed, config, inputs.adapter) if resumed else None
        ),
        images=inputs.images,
        **options,
    )
    world.together(lambda: held.append(stack.enter_context(ready)))
    if getattr(held[0].network.model, "is_quantized", False) and not held[0].network.adapted:
        raise InputError("model: its weights are quantized, and cannot train. Add [lora].")
    return held[0]


def _distribute(config: Config, model: LoadedModel, world: World, stack: ExitStack) -> Replicas:
    if not _uses_fsdp(config, world):
        return Replicas(world, model.network, model.policy)
    from umbel.distributed.shards import Shards  # FSDP takes a second to import

    tower = model.policy.tower
    keeps_tower = bool(tower and (model.sees or config.environments))
    if tower and model.sees and (tower.trains or not tower.is_shared):
        raise InputError(
            "distributed.strategy: FSDP takes images only through a frozen tower, and on the fast "
            'path. Set it to "data_parallel".'
        )
    is_users = not isinstance(config.model.path, str)
    decodes, device = config.uses_own_sampler, choose_device(world.device)
    return Shards(world, model.network, model.policy, device, is_users, decodes, stack, keeps_tower)
