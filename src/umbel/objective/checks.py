"""Load a run's advantage and loss, and try the user's own before the model loads."""

from umbel.config.objective import ObjectiveConfig
from umbel.errors import InputError
from umbel.objective.advantage_function import Advantage
from umbel.objective.own_loss import OwnLoss, needs_reference


def checked_functions(
    objective: ObjectiveConfig, has_sampler: bool
) -> tuple[Advantage, OwnLoss | None]:
    advantage, loss = Advantage(objective), OwnLoss(objective) if objective.loss else None
    own = [each.function for each in (objective.advantage and advantage, loss) if each]
    for name in objective.options:
        if not any(name in function.options for function in own):
            raise InputError(
                f"objective.options.{name}: no function of yours has an argument of that name. "
                "Add one, or remove the key."
            )
    if objective.sync_every and not needs_reference(objective, loss):
        raise InputError("objective.sync_every: nothing reads the reference. Remove the key.")
    if objective.advantage:
        advantage.check()
    if loss:
        loss.check(has_sampler)
    return advantage, loss
