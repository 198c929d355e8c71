"""The checks catch the faults that they are for, and the timings' arithmetic is right."""

import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from lehr.commands.gpu_check import command, paths, study, timing
from lehr.commands.gpu_check.processes import Options
from lehr.commands.init import presets
from lehr.model.mixers import attention
from lehr.model.transformer import Transformer
from lehr.params.load import load_params
from lehr.train.optim.optimizers import Optimizer
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

CPU = torch.device("cpu")


def check_with_fault(name, monkeypatch, plant):
    """The outcome when `plant` breaks the run on the device, and not the reference run before it."""
    case, train = paths.CASES[name], paths._train

    def train_with_fault(trained, ranks):
        if trained is case:
            plant()
        return train(trained, ranks)

    monkeypatch.setattr(paths, "_train", train_with_fault)
    return paths.check_training(case, Ranks())


@pytest.mark.parametrize(("name", "ignored"), [("windowed attention", "window"), ("packed examples", "mask")])
def test_attention_that_sees_too_much_is_caught(monkeypatch, name, ignored):
    attend = attention.attend

    def careless(query, key, value, mask=None, window=None):
        return attend(query, key, value, **{"mask": mask, "window": window, ignored: None})

    outcome = check_with_fault(name, monkeypatch, lambda: monkeypatch.setattr(attention, "attend", careless))
    assert outcome.status == "failed"
    assert "a token's loss" in outcome.detail


@pytest.mark.parametrize("name", ["fp32", "AdamW with clipping", "ternary weights", "LoRA"])
def test_an_update_that_does_nothing_is_caught(monkeypatch, name):
    step = Optimizer.step

    def skipping(self, multiplier, loss, unscale=None):
        return step(self, multiplier, loss * torch.nan, unscale)

    outcome = check_with_fault(name, monkeypatch, lambda: monkeypatch.setattr(Optimizer, "step", skipping))
    assert outcome.status == "failed"
    assert outcome.detail.startswith("its loss is")


def test_the_back_off_meets_the_allocators_own_error():
    assert paths.check_training(paths.CASES["backing off when out of memory"], Ranks()).status == "ok"


def test_generation_that_forgets_its_cache_is_caught(monkeypatch):
    assert paths.check_generation(CPU, {}).status == "ok"
    decode = Transformer.decode

    def forgetful(self, ids, cache, last):
        cache.states.clear()
        return decode(self, ids, cache, last)

    monkeypatch.setattr(Transformer, "decode", forgetful)
    assert paths.check_generation(CPU, {}).status == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_follow_one_on_gloo(tmp_path, kind):
    outcome = paths.check_two_ranks(kind, CPU, tmp_path)
    assert outcome.status == "ok"
    assert outcome.figures["loss_gap"] < 1e-3


def test_the_study_is_the_default_ones_largest_run():
    runs = load_params(presets()["default"]).runs
    assert max(runs, key=lambda name: runs[name].model.width) == study.RUN


@pytest.mark.slow
def test_a_resume_that_loses_the_weights_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "8"})  # As in a cluster's container.
    monkeypatch.setattr(Stepper, "load", lambda *arguments: None)
    outcome = study.check(CPU, True, tmp_path / "study")
    assert outcome.status == "failed"
    assert "the resumed run has" in outcome.detail


def test_every_timed_preset_is_read_from_its_file():
    loads = {name: timing.Timing(name, CPU, Options()) for name in command.TIMINGS if name != "llama"}
    assert {name: (each.vocab_size, each.sequences, each.shape.context) for name, each in loads.items()} == {
        "gpt2": (50_257, 512, 1024),
        "multilingual": (65_536, 488, 2048),
        "hybrid": (50_257, 32, 8192),
        "t4": (50_257, 32, 1024),
        "ternary": (259, 8, 2048),
    }
    assert (loads["multilingual"].optimizer.name, loads["t4"].runtime.compile) == ("adamw", True)
    assert loads["gpt2"].tokens == pytest.approx(20 * 124e6, rel=0.01)


@pytest.mark.parametrize(
    ("passes", "a_pass", "method"),
    [(1, 0.1, "whole"), (4, 0.1, "whole"), (61, 0.2, "extrapolated"), (30.5, 0.2, "extrapolated"), (9, 5, "extrap")],
)
def test_a_long_step_is_timed_from_short_ones(monkeypatch, passes, a_pass, method):
    timed, an_update, clock = timing.Timing("gpt2", CPU, Options()), 0.07, [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    timed.feed = feed = paths.SyntheticFeed(8, 11, int(2 * passes))

    def step(number, *_):
        clock.append(clock[-1] + an_update + a_pass * len(list(feed.batches(feed.items(number), 2))))

    timed.stepper = SimpleNamespace(step=step)
    seconds, how = timed.whole_step(passes)
    assert seconds == pytest.approx(passes * a_pass + an_update)
    assert how.startswith(method)
    assert clock[-1] < 6 + 10 * a_pass


def test_utilisation_counts_the_flops_that_were_taken(monkeypatch):
    ticks = itertools.count()  # Whatever is timed takes one second.
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(Transformer, "flops_taken", lambda self, statistics: 1000 * ("loss" in statistics))
    monkeypatch.setattr(timing, "peak_flops", lambda device, precision: 1e6)
    figures = timing.Timing("gpt2", CPU, Options(small=True)).speed().figures
    assert (figures["tokens_per_second"], figures["mfu"]) == (4 * 32, pytest.approx(0.128))


@pytest.mark.slow
def test_the_llamas_blocks_and_its_own_loss_are_compiled(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, examples):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    timed = timing.Timing("llama", CPU, Options(small=True))
    timed.runtime = timed.runtime.model_copy(update={"compile": True})
    assert timed.speed().figures["compiled"]
    timed.stepper.finish(None)
    assert all(any(name in graph for graph in graphs) for name in ("silu", "cross_entropy"))


def test_the_profile_lists_the_costliest_operators_first():
    timed = timing.Timing("gpt2", CPU, Options(small=True, profile=True, micro_batch=2))
    assert timed.profile().status == "skipped"
    assert timed.speed().figures["micro_batch"] == 2
    kernels = timed.profile().figures["kernels"]
    assert "aten::mm" in [kernel["name"] for kernel in kernels]
    assert kernels == sorted(kernels, key=lambda kernel: -kernel["seconds"])
