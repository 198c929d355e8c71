"""Tiny projects on a real GPU, against the same ones on the CPU."""

import pytest
import torch
from device_studies import STUDIES, TUNE, assert_learnt_from_own_replies, figures, project
from tuning_helpers import with_base

import lehr

pytestmark = pytest.mark.gpu
NEEDS = {"media": "av", "ternary media": "av", "llama nf4": "bitsandbytes"}


def built(folder, study, accelerator):
    sandbox = project(folder, study, accelerator)
    sandbox.build()
    return sandbox


@pytest.mark.parametrize("study", [study for study in STUDIES if study != "own replies"])
def test_a_study_follows_the_cpu(tmp_path, study):
    pytest.importorskip(NEEDS.get(study, "transformers"))
    on_gpu, on_cpu = (built(tmp_path / accelerator, study, accelerator) for accelerator in ("auto", "cpu"))
    assert on_gpu.facts("models/tuned")["runtime"]["device"] == torch.cuda.get_device_name()
    is_random = "ternary" in study or "gpt2" in study  # A GPU draws other votes, and other masks for GPT-2's dropout.
    assert figures(on_gpu) == pytest.approx(figures(on_cpu), rel=0.1 if is_random else 0.02)
    speaker = lehr.load(on_gpu.results / "models/tuned")
    assert speaker.model.device.type == "cuda"
    assert isinstance(speaker.generate("The fox", max_tokens=3, temperature=1), str)


def test_a_model_learns_from_its_own_replies(tmp_path):
    assert_learnt_from_own_replies(built(tmp_path / "project", "own replies", "auto"))


def test_full_tuning_in_8_bit_moments_follows_fp32(sandbox):
    pytest.importorskip("bitsandbytes")
    losses = []
    for moments in ("auto", "fp32"):
        with_base(sandbox, "llama", method="full", moments=moments, **TUNE).build("models/tuned")
        losses.append([row["loss"] for row in sandbox.rows("tuned")])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
