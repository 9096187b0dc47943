"""The typed settings of a run. Nothing here imports torch."""

from umbel.config.loading import load_config
from umbel.config.schema import Config

__all__ = ["Config", "load_config"]
