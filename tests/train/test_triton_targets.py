"""Every Triton kernel compiles for a T4, an A100 and an H100. That needs no driver, and runs nothing.

lehr's own code launches the kernels, so Triton specialises them on the arguments that they really get. It happens in
a process of its own, because a process that has used Triton's interpreter cannot compile.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lehr.model.devices import OLDEST_FOR_TRITON
from lehr.model.ternary.layers import TernaryLinear
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.ternary import TernaryRule

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs the triton extra")
TARGETS = (75, 80, 90)


def launch_everything():
    """Triton makes a variant for each dtype, and for whether each integer is 1, a multiple of 16, or neither."""
    from lehr.model.kernels.triton_softmax import cross_entropy

    wide, router = TernaryLinear(768, 2304, 32, 1.0), TernaryLinear(768, 9, 32, 1.0)
    wide.backend = router.backend = "triton"
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        wide(torch.zeros(1, 768, dtype=dtype))
        cross_entropy(torch.zeros(1, 50_304, dtype=dtype), torch.zeros(1, dtype=torch.long), 50_257)
    router(torch.zeros(5, 768, requires_grad=True)).sum().backward()
    for part, threshold in ((router, 1), (router, 64), (TernaryLinear(13, 7, 4, 1.0), 3)):
        rule = TernaryRule({"part": part}, OptimizerSettings(threshold=threshold))
        rule.backend = "triton"
        rule.step(1.0, torch.zeros(()))


def compile_for(target):
    """The names of all kernels, and for each launch its kernel, the architecture and the size of the binary."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    card = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", target, 32),
    )
    driver.set_active(card)
    launches, real_run = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = real_run(kernel, *arguments, warmup=True, **options)
        launches.append([kernel.__name__, binary.metadata.target.arch, len(binary.asm["cubin"])])

    with mock.patch.object(JITFunction, "run", compile_only):
        launch_everything()
    from lehr.model.kernels import triton_softmax
    from lehr.model.ternary import triton_kernels

    kernels = [
        name for name, each in (vars(triton_kernels) | vars(triton_softmax)).items() if isinstance(each, JITFunction)
    ]
    return {"kernels": kernels, "launches": launches}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target, tmp_path):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(target)]
    process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout.splitlines()[-1])
    assert {name for name, _, _ in result["launches"]} == set(result["kernels"]) != set()
    assert all(architecture == target and size > 0 for _, architecture, size in result["launches"])


def test_auto_takes_triton_from_the_oldest_target():
    assert divmod(min(TARGETS), 10) == OLDEST_FOR_TRITON


if __name__ == "__main__":
    print(json.dumps(compile_for(int(sys.argv[1]))))
