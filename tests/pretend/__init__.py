"""A pretend GPU: tensors in main memory that say they are on `cuda` or `mps`.

It refuses what a real one would, and counts waits, launches, shapes and bytes. It proves nothing
about real kernels, streams or speed.
"""

from tests.pretend.patches import pretending

__all__ = ["pretending"]
