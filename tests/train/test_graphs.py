"""What torch.compile really compiles, seen by a counting back end, and what happens when memory runs out."""

import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
from train.harness import on_ranks
from train.tiny import make_job, run

from lehr.params.runtime import Runtime
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper, even_size

PARTS = {"window": 4, "modes": 4, "chunk": 4}


class Compiler:
    """Runs each graph as it is, and notes which weights went into it."""

    def __init__(self):
        self.built, self.failures, self.uses = 0, [], Counter()

    def __call__(self, graph, examples):
        if self.failures:
            raise self.failures.pop()
        self.built += 1

        def run_graph(*inputs):
            self.uses.update(id(each) for each in inputs if isinstance(each, torch.nn.Parameter))
            return graph(*inputs)

        return run_graph

    def uses_in_a_step(self, stepper):
        """The numbers of times that the blocks' weights are read by a graph. An eager block's would be 0."""
        self.uses.clear()
        built = self.built
        stepper.step(0, 0.1, 0)
        assert self.built == built, "a step compiled something that `prepare` had not"
        return {self.uses[id(each)] for each in stepper.model.blocks.parameters()}


@pytest.fixture
def compiler(monkeypatch):
    real, counting = torch.compile, Compiler()
    monkeypatch.setattr(torch, "compile", lambda function, **more: real(function, backend=counting, **more))
    yield counting
    torch.compiler.reset()


@pytest.fixture
def stepper_of():
    made = []

    def make(pattern, sequences=4, fitting=None, error=torch.OutOfMemoryError, **runtime):
        """More than `fitting` rows raise `error` after the last block, where activations peak."""
        job = make_job(shape=PARTS | {"pattern": pattern, "layers": max(2, len(pattern))}, sequences=sequences)

        def cramped(module, inputs):
            if fitting and len(inputs[0]) > fitting:
                raise error

        job.model.norm.register_forward_pre_hook(cramped)
        made.append(Stepper(job, Runtime(**runtime), Ranks()))
        made[-1].prepare(0, 0)
        return made[-1]

    yield make
    for stepper in made:
        stepper.finish(None)


@pytest.mark.parametrize("pattern", ["A", "SL"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_block_runs_compiled_and_again_under_checkpointing(compiler, stepper_of, pattern, checkpointing):
    stepper = stepper_of(pattern, compile=True, activation_checkpointing=checkpointing)
    assert stepper.compiled
    assert compiler.uses_in_a_step(stepper) == {1 + checkpointing}


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["WA", "SL"])
def test_blocks_stay_compiled_after_many_back_offs(compiler, stepper_of, pattern):
    stepper = stepper_of(pattern, sequences=32, fitting=1, compile=True, micro_batch=32)
    assert (stepper.compiled, stepper.micro_batch) == (True, 1)
    assert compiler.uses_in_a_step(stepper) == {32}


@pytest.mark.slow
def test_more_kinds_and_shapes_of_block_than_torch_has_slots_for(compiler, stepper_of):
    stepper = stepper_of("AWSLN", sequences=5, compile=True, micro_batch=3)
    assert compiler.uses_in_a_step(stepper) == {2}


def test_running_out_of_memory_inside_the_compiler_shrinks_the_pass_and_stays_compiled(compiler, stepper_of):
    compiler.failures.append(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB"))
    stepper = stepper_of("A", compile=True, micro_batch=4)
    assert (stepper.compiled, stepper.micro_batch) == (True, 2)
    assert compiler.uses_in_a_step(stepper) == {2}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_later_failure_of_the_compiler_is_told_and_recorded(tmp_path, compiler, capsys, checkpointing):
    def break_compiler():
        torch.compiler.reset()
        compiler.failures.append(OSError("the disk is full"))

    job = make_job(4, 0, events={2: break_compiler})
    result = run(tmp_path / "compiled", job, compile=True, activation_checkpointing=checkpointing)
    assert "torch.compile failed" in capsys.readouterr().err
    assert result.facts["runtime"]["compiled"] is False
    assert result.losses == pytest.approx(run(tmp_path / "eager", make_job(4, 0)).losses, abs=1e-5)


def test_a_compiler_that_is_switched_off_is_not_reported_as_compiling(stepper_of):
    with torch.compiler.set_stance("force_eager"):
        assert not stepper_of("A", compile=True).compiled


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_with_checkpointing_follows_eager_mode(tmp_path):
    shape = PARTS | {"pattern": "AS"}
    result = run(tmp_path / "compiled", make_job(4, 0, shape=shape), compile=True, activation_checkpointing=True)
    assert result.facts["runtime"]["compiled"]
    assert result.losses == pytest.approx(run(tmp_path / "eager", make_job(4, 0, shape=shape)).losses, abs=1e-4)


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes."),
    ],
    ids=str,
)
def test_each_librarys_way_of_running_out_of_memory_backs_off(stepper_of, error):
    stepper = stepper_of("A", sequences=10, fitting=4, error=error, micro_batch=10)
    stepper.step(0, 0.1, 0)
    assert stepper.micro_batch == 2


def test_another_error_does_not(stepper_of):
    stepper = stepper_of("A", fitting=2, error=RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        stepper.step(0, 0.1, 0)


@pytest.mark.parametrize(
    ("most", "share", "size"), [(64, 488, 61), (128, 64, 64), (7, 122, 7), (16, 60, 15), (4, 0, 1)]
)
def test_a_size_divides_the_share_unless_that_would_halve_it(most, share, size):
    assert even_size(most, share) == size


def compiled_on_ranks(ranks, folder, **runtime):
    compiler, real = Compiler(), torch.compile
    with mock.patch.object(torch, "compile", lambda function, **more: real(function, backend=compiler, **more)):
        result = run(folder, make_job(3, 0, sequences=4), ranks, compile=True, **runtime)
    return result.facts["runtime"]["compiled"], compiler.built, result.losses


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_ranks_share_one_graph_between_all_blocks_and_their_recomputation(tmp_path, parallelism):
    runtime = {"parallelism": parallelism, "activation_checkpointing": True}
    compiled, graphs, losses = on_ranks(2, compiled_on_ranks, tmp_path / "two", **runtime)[0]
    assert (compiled, graphs) == (True, 1)
    assert losses == pytest.approx(run(tmp_path / "one", make_job(3, 0, sequences=4)).losses, abs=1e-4)
