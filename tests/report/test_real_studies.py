"""The dashboards of a real ladder, a real sweep and two real experiments: by mouse, by keyboard and on a phone."""

import contextlib
import io
import re
import shutil
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import pandas as pd
import pytest
from browser_helpers import PHONE, chart, choose, dots, overflow, saved, settled, tab_to, tip, without_curves
from helpers import REPOSITORY, Sandbox

from lehr.commands.sweep import sweep
from lehr.errors import LehrError
from lehr.params.load import read_yaml
from lehr.report.dashboard import read_named
from lehr.report.summary_file import load_summary

RATES = (0.0002, 0.002, 0.02)
PREFIX = "a-long-name-that-all-share"


@pytest.fixture(scope="module")
def ladder():
    return {"results": load_summary(REPOSITORY / "docs/default-study")}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("swept") / "project").set(runs=None, defaults={"tokens": 2560})
    sweep(sandbox.project, [f"optimizer.lr={','.join(map(str, RATES))}", "seed=0,1"], None, PREFIX, "", False)
    sandbox.build()
    return sandbox


@pytest.fixture(scope="module")
def experiments(tmp_path_factory):
    """A commit with a rate that is too low, and the workspace with a better one."""
    sandbox = Sandbox(tmp_path_factory.mktemp("experiments") / "project")
    sandbox.set(runs={"small": {"optimizer": {"lr": 0.001}}}).build()
    sandbox.commit()
    sandbox.set(runs={"small": {"optimizer": {"lr": 0.02}}}).build()
    with contextlib.chdir(sandbox.root):
        for name, message in (("HEAD~1", "HEAD~1 has no results/summary.json"), ("nothing", "no git revision")):
            with pytest.raises(LehrError, match=message):
                read_named([Path(name)])
        return {label: without_curves(each) for label, each in read_named([Path("HEAD"), Path("workspace")]).items()}


def test_a_ladder_by_mouse_by_keyboard_and_on_paper(visit, ladder):
    tab = visit(ladder, permissions=["clipboard-read", "clipboard-write"])
    points = ladder["results"].laws[0].fit.holdout.points
    assert tab.inner_text("h1").startswith("The smaller models predict the largest to within")
    assert f"{points[-1]['predicted']:.4f}\t{points[-1]['loss']:.4f}" in tab.inner_text("#answer")
    tab_to(tab, chart(tab, "prediction"))
    read = []
    for key in ("ArrowRight", "ArrowRight", "ArrowDown", "End", "Escape"):
        tab.keyboard.press(key)
        read.append(tip(tab, "prediction").split("\n")[0])
    assert read == ["tiny-512k", "tiny", "small-1M", "small", ""]

    tab_to(tab, tab.get_by_label("Compute budget"))
    tab.keyboard.press("End")
    assert "With 100 times the compute" in tab.inner_text("#answer")
    assert "compute=100" in tab.url

    dots(tab, "prediction").first.hover(force=True)
    assert tip(tab, "prediction").startswith("tiny-512k\nbits per byte: ")

    tab.get_by_role("button", name="Copy").first.click()
    tab.get_by_role("button", name="Copied").wait_for()
    copied = pd.read_csv(io.StringIO(tab.evaluate("navigator.clipboard.readText()")), sep="\t")
    assert list(copied["predicted"]) == pytest.approx([point["predicted"] for point in points], abs=1e-12)
    drawing = ElementTree.fromstring(saved(tab, tab.get_by_role("button", name="Save SVG").first))
    assert "166k, predicted" in set(drawing.itertext())
    assert saved(tab, tab.get_by_role("button", name="Save PNG").first).startswith(b"\x89PNG")

    assert "held-out loss" in tab.inner_text("#tuning") and "tuned" not in tab.locator("#samples h3").all_inner_texts()
    tab.locator("#lineage summary").first.click()
    tab.locator("#lineage dt").first.wait_for()
    assert not re.search(r"\d{8}", tab.inner_text("#lineage"))

    tab.set_viewport_size({"width": 720, "height": 800})  # A sheet of A4, less its margins.
    tab.emulate_media(media="print")
    assert tab.evaluate("[...document.querySelectorAll('table')].every((t) => t.getBoundingClientRect().right <= 720)")


def test_a_ladder_on_a_phone(visit, ladder):
    tab = visit({"results": without_curves(ladder["results"])}, fragment="#compute=100", **PHONE)
    assert "With 100 times the compute" in tab.inner_text("#answer")
    assert overflow(tab) == 0
    for name in ("prediction", "scaling"):
        dots(tab, name).first.tap(force=True)
        assert tip(tab, name).startswith("tiny-512k")
    assert tip(tab, "prediction") == ""


def means_by_rate(summary):
    models = summary.models.values()
    return [fmean(each.bpb for each in models if each.settings["optimizer.lr"] == rate) for rate in RATES]


def test_a_sweep_by_mouse_and_by_keyboard(visit, swept):
    summary = load_summary(swept.results)
    means = means_by_rate(summary)
    tab = visit({"results": summary})
    headline = tab.inner_text("h1")
    assert headline.startswith(f"The best optimizer.lr is 0.02, ahead of 0.002 by {means[1] - means[2]:.4f} ")
    assert swept.facts(".")["message"].startswith(f"\n{headline}.\n")
    assert tab.locator("#scaling, #tuning, #best").count() == 0
    starred = tab.locator("#models tbody th", has_text="lowest mean").all_inner_texts()
    assert sorted(cell.split()[0] for cell in starred) == [f"{PREFIX}-lr0p02-seed{seed}" for seed in (0, 1)]
    dots(tab, "sweep-optimizer-lr").last.hover(force=True)
    assert f"score: {means[2]:.4f}\n95% interval: " in tip(tab, "sweep-optimizer-lr")
    table = pd.read_csv(io.BytesIO(saved(tab, tab.get_by_role("button", name="Save CSV").first)))
    assert (list(table["value"]), list(table["mean"])) == (list(RATES), pytest.approx(means))

    tab.locator("h1").click()
    tab_to(tab, chart(tab, "sweep-optimizer-lr"))
    tab.keyboard.press("ArrowRight")
    assert tip(tab, "sweep-optimizer-lr").startswith(f"{PREFIX}-lr0p0002\n")
    tab_to(tab, tab.locator("#answer").get_by_role("button", name="mean"))
    tab.keyboard.press("Enter")
    assert tab.locator("#answer tbody th").all_inner_texts() == ["0.02", "0.002", "0.0002"]

    for name in tab.locator("figure").evaluate_all("(all) => all.map((each) => each.dataset.name)"):
        assert (swept.results / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")

    # On a phone, long names are still whole.
    tab.set_viewport_size({"width": PHONE["width"], "height": 800})
    tab.wait_for_function("() => [...document.querySelectorAll('.chart svg')].every((each) => each.clientWidth <= 360)")
    assert overflow(tab) == 0
    assert tab.locator("#models tbody th").evaluate_all("(cells) => cells.every((c) => c.scrollWidth <= c.clientWidth)")
    assert set(chart(tab, "pretraining-loss").locator(".role-legend-label text").all_text_contents()) == set(
        summary.models
    )


def test_experiments_by_mouse_and_by_keyboard(visit, experiments):
    before, after = (summary.models["small"].bpb for summary in experiments.values())
    tab = visit(experiments)
    lead = re.fullmatch(r"workspace wins, ahead of HEAD by (\S+) .*: (\S+) to (\S+)\)", tab.inner_text("h1"))
    assert float(lead[2]) < float(lead[1]) == round(before - after, 4) < float(lead[3])
    assert chart(tab, "experiments").locator(".role-axis-title").text_content().endswith("notes (lower is better)")
    assert "optimizer.lr 0.001, not 0.02" in tab.inner_text("#experiments")
    assert set(tab.locator(".whose").all_inner_texts()) == {"Experiment: workspace"}

    choose(tab, "Experiment", "HEAD")
    tab.get_by_role("link", name="Models").click()
    link = tab.url
    tab.reload()
    assert settled(tab).url == link and f"{before:.4f}" in tab.inner_text("#models")
    assert set(tab.locator(".whose").all_inner_texts()) == {"Experiment: HEAD"}

    tab_to(tab, tab.get_by_label("Experiment", exact=True))
    tab.keyboard.press("ArrowDown")
    assert tab.locator(".whose").first.inner_text() == "Experiment: workspace"
    tab_to(settled(tab), chart(tab, "experiments"))
    tab.keyboard.press("ArrowRight")
    assert tip(tab, "experiments").startswith("workspace: small")


def test_experiments_on_a_phone(visit, experiments):
    tab = visit(experiments, **PHONE)
    assert overflow(tab) == 0
    dots(tab, "experiments").last.tap(force=True)
    assert re.match(r"HEAD: small\nscore: .*\nchange: \+", tip(tab, "experiments"))


def test_the_figures_follow_the_study_without_losing_a_users_file(swept):
    figures = swept.results / "figures"
    assert {"0.0002", "0.002", "0.02"} < set(ElementTree.parse(figures / "sweep-optimizer-lr.svg").getroot().itertext())

    other = Sandbox(
        shutil.copytree(swept.root, swept.root.with_name("other")), read_yaml(swept.root / "params.yaml"), fill=False
    )
    (other.results / "figures/mine.svg").write_text("mine")
    one_run = dict(list(other.params["runs"].items())[:1])
    other.set(runs=None).set(runs=one_run).build()
    assert not list(other.results.glob("figures/sweep-*"))
    # The plan for DVC saves a copy too, since DVC empties the folder.
    assert (other.results / "figures/mine.svg").read_text() == (other.root / "kept/report/figures/mine.svg").read_text()
