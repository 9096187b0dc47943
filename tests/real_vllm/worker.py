"""vLLM's worker imports this for its `worker_extension_cls`."""

import pytest

from tests import cuda_stand_ins

cuda_stand_ins.in_any_process(pytest.MonkeyPatch())
cuda_stand_ins.in_vllms_modules(pytest.MonkeyPatch())


class WithoutCuda:
    pass
