"""The GPU check's own logic, on the CPU."""

import pytest
import torch

from lehr.params.model import Shape
from lehr.train import gpu_check, stepper

CPU = torch.device("cpu")


def test_the_timed_model_is_gpt2s_size():
    assert gpu_check.GPT2.parameters(50_257) == pytest.approx(124e6, rel=0.01)


@pytest.mark.slow
def test_sound_paths_pass_and_a_broken_one_is_named(monkeypatch):
    assert set(dict(gpu_check.check_paths(CPU, compiled=False)).values()) == {None}
    monkeypatch.setattr(stepper.LossScaler, "update", lambda self, skipped: self.scale.fill_(torch.inf))
    faults = {name: fault for name, fault in gpu_check.check_paths(CPU, compiled=False) if fault}
    assert list(faults) == ["fp16 with a loss scaler"]


def test_both_sides_are_timed():
    sides = list(gpu_check.measure(CPU, Shape(layers=1, width=32, context=16), 101, 4, 2, compiled=False))
    assert [side["side"].split(",")[0] for side in sides] == ["lehr", "transformers' Llama"]
    assert all(side["tokens_per_second"] > 0 < side["mfu"] for side in sides)


@pytest.mark.gpu
def test_every_path_passes_on_a_gpu():
    assert {name: fault for name, fault in gpu_check.check_paths(torch.device("cuda", 0)) if fault} == {}
