"""Tables and figures as they will be printed, and the page's ways of getting about."""

import io
import re
import shutil
import subprocess

import pandas as pd
import pytest
from browser_helpers import PHONE, choose, overflow, saved, settled, without_curves
from helpers import HANG_SECONDS, REPOSITORY
from results_helpers import mixed, mixture_params, simulate, spanning_runs, study, varied

from lehr.report import latex
from lehr.report.answers import answers_of, closing_text
from lehr.report.charts import all_charts, figure_files
from lehr.report.layout import Column, Table
from lehr.report.summary_file import load_summary, revealed
from lehr.report.tables import table_files

LONG = "a-very-long-name-of-a-run-that-a-sweep-might-write"
LABELS = {"en": "English", "de": "German & Swiss", "hi": "Hindi", "zh": "Chinese", "mix-01": "Uniform, α = 0"}
# The texts of some drawings that leave their drawing, or that cover another text.
MISPRINTS = """(drawings) => drawings.flatMap((drawing) => {
    const frame = drawing.getBoundingClientRect();
    const isShown = (text) => text.textContent && getComputedStyle(text).opacity > 0;
    const texts = [...drawing.querySelectorAll("text")].filter(isShown);
    const boxes = texts.map((each) => each.getBoundingClientRect());
    const overlap = (a, b) => Math.min(
        Math.min(a.right, b.right) - Math.max(a.left, b.left), Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top));
    const isCut = (box) =>
        Math.max(frame.left - box.left, box.right - frame.right, frame.top - box.top, box.bottom - frame.bottom) > 1;
    const covers = (index) => boxes.slice(0, index).some((box) => overlap(box, boxes[index]) > 2);
    return texts.filter((_, index) => isCut(boxes[index]) || covers(index)).map((each) => each.textContent);
})"""


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    rates = {
        f"{LONG}-{name}-{index}-seed{seed}": {"tokenizer": name, "optimizer": {"lr": rate}, "seed": seed}
        for name in ("bpe", "bytes")
        for index, rate in enumerate((0.003, 0.01, 0.03))
        for seed in (0, 1)
    }
    runs = {name: run | {"model": {"width": 32}} for name, run in rates.items()}
    mixtures = mixture_params(runs=spanning_runs(), report={"labels": LABELS, "metric": {"en": 2, "de": 1, "hi": 1}})
    return {
        "ladder": load_summary(REPOSITORY / "docs/default-study"),
        "sweep": simulate(tmp_path_factory.mktemp("sweep"), study((), (), runs=runs)),
        "mixtures": mixed(tmp_path_factory.mktemp("mixtures"), mixtures),
    }


@pytest.fixture(scope="module")
def figures(studies):
    return {name: figure_files(summary) for name, summary in studies.items()}


def compiled(folder, text):
    """Return the complaints in the log of a document."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    (folder / "paper.tex").write_text(text, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=HANG_SECONDS, check=False)
    log = (folder / "paper.log").read_text(errors="replace")
    assert done.returncode == 0, log[-2000:]
    return re.findall(r"(?:Overfull|Float too large|Missing character).*\n.*", log)


@pytest.mark.slow
def test_three_studies_make_one_pdf_with_no_overfull_box(studies, figures, tmp_path):
    bodies = []
    for name, summary in studies.items():
        files = {path: text.encode() for path, text in table_files(summary).items()}
        for path, contents in (files | {f"figures/{path}": each for path, each in figures[name].items()}).items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_bytes(contents)
        preamble, body, _ = re.split(r"\\(?:begin|end){document}", files["tables/report.tex"].decode())
        assert body.count(r"\includegraphics") == len(all_charts(summary))
        bodies.append(re.sub(r"{(?=tables/|figures/|scaling\.tex)", f"{{{name}/", body))
    document = preamble + r"\begin{document}" + r"\clearpage".join(bodies) + r"\end{document}"
    assert compiled(tmp_path, document) == []


@pytest.mark.slow
@pytest.mark.parametrize("points", [10, 11, 12])
def test_wide_long_and_odd_tables_fit_with_booktabs_alone(tmp_path, points):
    odd = r"50% \input{x} a_b & #1 ~^ <|> [*] -- é ß α " + "W" * 60
    scores = [Column(f"{LONG[: 3 * n]}{n}", "x", lambda _: "-10.1234 (-1.0 to +2.0)", "verdict") for n in range(9)]
    wide = Table([Column(odd, "name"), *scores], [{"name": odd, "x": 1, "verdict": "best"}] * 2)
    long = Table([Column("name", "name"), Column.figure("x", "{:.2e}".format)], [{"name": LONG * 2, "x": 1e-12}] * 90)
    files = table_files(varied(tmp_path / "study", odd))
    tables = [latex.tabular(wide), latex.tabular(long)]
    tables += [text for path, text in files.items() if path.endswith(".tex") and path != "tables/report.tex"]
    start = rf"\documentclass[{points}pt]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    assert compiled(tmp_path, "\n".join([start, *tables, r"\end{document}"])) == []
    assert "$-$10.1234 ($-$1.0 to" in tables[0] and r"1.00$\times10^{-12}$" in tables[1]


@pytest.mark.slow
def test_figures_are_legible_in_a_column_and_no_label_is_cut_or_covered(browser, figures):
    tab = browser.new_page()
    for files in figures.values():
        drawings = [contents.decode() for name, contents in files.items() if name.endswith(".svg")]
        tab.set_content("".join(f"<div>{each}</div>" for each in drawings))
        assert tab.locator("svg").evaluate_all(MISPRINTS) == []
        for drawing in drawings:
            letters = min(map(float, re.findall(r'font-size="([\d.]+)px"', drawing)))
            assert letters * 3.25 * 72 / float(re.search(r'width="([\d.]+)"', drawing)[1]) >= 8
        plots = tab.locator("svg > g > g > g > .background").evaluate_all("(all) => all.map((e) => e.getBBox().width)")
        assert len(plots) == len(drawings) and min(plots) > 240
    tab.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ladder", "sweep", "mixtures"])
def test_each_dashboard_fits_a_phone(visit, studies, name):
    tab = visit({name: studies[name]}, **PHONE)
    assert overflow(tab) == 0
    assert tab.locator(".chart svg").evaluate_all(MISPRINTS) == []
    assert ("one seed for each recipe" in tab.inner_text("#answer")) == (name != "sweep")


def test_each_figure_has_its_own_caption(studies):
    for summary in studies.values():
        charts = all_charts(summary)
        assert len({chart.full_caption for chart in charts}) == len({chart.name for chart in charts}) == len(charts)
    assert all("on notes" in each.title for each in all_charts(studies["sweep"]) if each.name.startswith("sweep"))


def test_the_table_of_scores_marks_each_columns_best_and_its_ties(studies):
    files = table_files(studies["mixtures"])
    table = pd.read_csv(io.StringIO(files["tables/scores.csv"]))
    assert len(table) == 12 and LABELS["mix-01"] in set(table.model)
    for source in ("en", "de", "hi", "zh"):
        best = table[f"evals.{source}"].min()
        assert (
            rf"\textbf{{{best:.4f}}}" in files["tables/scores.tex"] and f"**{best:.4f}**" in files["tables/mixtures.md"]
        )
    assert files["tables/scores.tex"].count(r"\textbf") == 5 and r"German \&" in files["tables/scores.tex"]

    sweep = studies["sweep"]  # Its rates change nothing.
    ties = [place for place in sweep.ranking if place.verdict == "no clear difference"]
    assert table_files(sweep)["tables/scores.tex"].count(r"\underline") == len(ties) > 0


def test_users_choose_the_columns_and_the_labels(tmp_path):
    runs = {f"r{n}-{seed}": {"optimizer": {"lr": n / 100}, "seed": seed} for n in (1, 2) for seed in (0, 1)}
    labels = {"r1": "Slow", "r2-0": "Fast", "optimizer.lr": "Rate", "notes": "Notes", 0.02: "high"}
    report = {"labels": labels, "columns": ["optimizer.lr", "seeds", "metric"]}
    summary = simulate(tmp_path, study((), (), runs=runs, report=report))
    heading, _, *rows = table_files(summary)["tables/scores.md"].splitlines()[:4]
    assert heading == "| model | Rate | seeds | Notes |"
    assert sorted(row.split(" | ")[:3] for row in rows) == [["| Fast", "high", "2"], ["| Slow", "0.01", "2"]]
    assert all_charts(summary)[0].title == "Bits per byte on Notes, by Rate"


def test_tasks_have_their_intervals_and_excel_gets_a_byte_order_mark(studies):
    files = table_files(studies["ladder"])
    assert re.search(r"\| \S+ \(\S+ to \S+\) \|", files["tables/tasks.md"])
    for path, text in files.items():
        assert not path.endswith(".csv") or text.isascii() or text.startswith("\ufeff")
    assert not files["tables/differences.csv"].isascii()


def test_unrelated_models_get_no_advice_on_scaling(tmp_path):
    sizes = {"a": (32, "1024k"), "b": (96, "256k"), "c": (256, "2048k")}
    runs = {name: {"model": {"width": width}, "tokens": tokens} for name, (width, tokens) in sizes.items()}
    assert [each.kind for each in answers_of(simulate(tmp_path / "a", study((), (), runs=runs)))] == ["best"]
    lengths = simulate(tmp_path / "b", study((32,)))
    assert answers_of(lengths)[1].headline.startswith("The best number of tokens is 1.02M")
    assert "law" not in closing_text(lengths)


@pytest.mark.parametrize("has_column", [True, False])
def test_the_table_of_models_explains_only_columns_that_it_has(visit, studies, has_column):
    summary = without_curves(studies["ladder"]).model_copy(deep=True)
    if not has_column:
        for model in summary.models.values():
            model.percent_optimal = None
    assert visit({"one": summary}).inner_text("#models").count("of optimal") == 2 * has_column


def top_of(locator):
    return locator.evaluate("(element) => element.getBoundingClientRect().top")


def test_choices_and_links_lead_to_their_place(visit, studies):
    tab = visit({"one": without_curves(studies["ladder"])})
    search = tab.get_by_label("Filter by name")
    search.fill("l")
    before = top_of(search)
    search.fill("")
    tab.wait_for_timeout(100)
    assert top_of(search) == before and tab.evaluate("scrollY") > 0

    choose(tab, "Score", tab.get_by_label("Score", exact=True).locator("option").last.inner_text())
    shared = visit(fragment=f"#{tab.url.partition('#')[2]}", **PHONE)
    shared.wait_for_function(
        "() => Math.abs(document.querySelector('[data-key=compared]').getBoundingClientRect().top - 100) < 50"
    )

    row = tab.locator("#models tbody tr", has=tab.get_by_role("link", name="small-512k", exact=True))
    row.get_by_role("link", name="small-512k").click()
    settings = tab.locator("#lineage [data-model=small-512k]")
    settings.get_by_text("optimizer.lr", exact=True).wait_for()
    assert 0 < top_of(settings) < 200


def test_a_row_leads_to_its_samples(visit, studies):
    tab = visit({"one": without_curves(revealed(studies["mixtures"]))})
    tab.locator("#models tbody tr").last.get_by_role("link", name="samples").click()
    last = studies["mixtures"].ranking[-1].models[0]
    assert 0 < top_of(settled(tab).locator(f"#samples [data-model={last}]")) < 700
    assert saved(tab, tab.get_by_role("button", name="Save CSV").first).startswith(b"\xef\xbb\xbf")
