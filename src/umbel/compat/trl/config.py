"""`GRPOConfig`."""

from typing import Any

from umbel.compat.bags import config_class
from umbel.compat.trl.fields import ARGUMENTS
from umbel.distributed.launch import launched_processes

GRPOConfig: Any = config_class("GRPOConfig", ARGUMENTS, "TRL's arguments, with its defaults.")
GRPOConfig.__module__ = __name__
GRPOConfig.world_size = property(lambda _self: launched_processes())
