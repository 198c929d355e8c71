"""The page, in headless Chromium."""

import copy

import pytest
from browser_helpers import choose, settled, without_curves
from helpers import REPOSITORY
from results_helpers import lossy, simulate, study, varied

from lehr.errors import LehrError
from lehr.report.dashboard import page, read_named
from lehr.report.summary_file import load_summary, revealed

NASTY = "</script><img src=x onerror=\"document.title='run'\"><!-- {{script}} \u2028 & é"
PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return varied(tmp_path_factory.mktemp("varied"), NASTY)


def test_a_fine_tune_stands_beside_its_parent_and_its_replies_stay_text(visit, sandbox):
    tuning = {"pairs": "data/pairs.jsonl", "prompt": NASTY.replace("{", "(") + "{prompt}", "replies": 1, "limit": 30}
    sandbox.set(
        runs={"small": {"model": {"context": 128}}},
        sft={"tuned": {"from": "small", **tuning}},
        dpo={"liked": {"from": "tuned", "chosen": "{completion}", "rejected": " mill", **tuning}},
        exports={"out": {"from": "liked", "formats": ["gguf"], "quantize": "q4_0"}},
    ).build()
    tab = visit({label: without_curves(each) for label, each in read_named([sandbox.root]).items()}, width=390)
    shown = tab.inner_text("#tuning")
    for words in ("tuned against small", "held-out loss", "liked against tuned", "pairs ranked right", "<img src=x"):
        assert words in shown
    assert "q4_0" in tab.inner_text("#exports") and tab.title() != "run"
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_every_control_works_and_its_choice_outlives_the_others(visit, summary):
    summary = copy.deepcopy(summary)
    for model in summary.models.values():
        if model.curve:
            model.curve.validation = {"notes": [[64_000, 2.0], [128_000, 2.0]], "more": [[64_000, 2.6871]]}
    tab = visit({"one": summary})
    answer = tab.inner_text("#answer")
    assert 'The best tokenizer is "bpe"' in answer and "wild diverged" in answer

    choose(tab, "Source", "more")
    choose(tab, "Single out", "w64")
    assert tab.get_by_label("Source", exact=True).input_value() == "more"
    lines = tab.locator("[data-name=pretraining-bpe-loss] .mark-line path")
    assert lines.evaluate_all("(all) => all.filter((each) => getComputedStyle(each).opacity > 0.5).length") == 4
    ticks = tab.locator("[data-name=pretraining-bpe-validation-more] .role-axis-label").last.locator("text")
    assert len(set(ticks.all_text_contents())) == ticks.count()

    for first in ("w32", NASTY):
        tab.locator("#models").get_by_role("button", name="parameters").click()
        assert tab.locator("#models tbody th").first.text_content().startswith(f"{first} ")
    tab.get_by_label("Filter by name").fill("-1")
    names, filtered = tab.locator("#models tbody th"), [f"w{width}-1" for width in (256, 128, 64, 32)]
    assert [name.strip() for name in names.all_inner_texts()] == filtered
    tab.reload()
    assert settled(tab).get_by_label("Source", exact=True).input_value() == "more"
    assert [name.strip() for name in names.all_inner_texts()] == filtered

    tab.evaluate("""() => {
        for (const menu of document.querySelectorAll("select")) {
            menu.selectedIndex = menu.options.length - 1;
            menu.dispatchEvent(new Event("change"));
        }
        document.querySelectorAll("button.more, summary").forEach((each) => each.click());
    }""")
    assert "Right answer" in tab.inner_text("#samples")
    tab.locator("#lineage dt", has_text="optimizer.lr").first.wait_for()


def test_on_a_dark_phone_users_text_stays_text_and_only_inline_media_is_shown(visit, summary):
    summary = revealed(summary)
    summary.models["w256"].samples += [
        {"prompt": PIXEL, "text": "a dot"},
        {"prompt": "", "text": "file:///a.png"},
    ]
    summary.models["constructor"] = summary.models["w32"]
    summary.sweeps[0].series[0].levels[0].label = NASTY
    tab = visit({NASTY: summary, "__proto__": summary}, 360, color_scheme="dark")
    assert "</script><img" in tab.text_content("[data-name=sweep-tokenizer] svg")
    assert f"The{NASTY}" in tab.locator(".sample").all_text_contents()
    assert [image.get_attribute("src") for image in tab.locator("img").all()] == [PIXEL]
    assert tab.title() == "Results · lehr"

    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    shade = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    assert tab.evaluate(shade) < 50
    tab.get_by_label("Switch between light and dark").click()
    assert tab.evaluate(shade) > 200


def test_empty_failed_and_small_studies_say_what_they_lack(visit, tmp_path):
    studies = {
        "No models yet": simulate(tmp_path / "a", study(())),
        "1 model failed": simulate(tmp_path / "b", study((32,), ()), ["w32"]),
        "There is no scaling law yet": simulate(tmp_path / "c", study((32, 64))),
        "cannot tell what to train next": simulate(tmp_path / "d", study((32, 64, 128))),
    }
    tab = visit({words: without_curves(each) for words, each in studies.items()})
    for words in studies:
        choose(tab, "Experiment", words)
        assert words in " ".join(tab.locator("h2, h3").all_inner_texts())
        assert "What to train next" not in tab.inner_text("main")


def test_summaries_of_earlier_releases_are_drawn_whole(visit):
    old = {
        name: load_summary(REPOSITORY / "tests/stored" / name / "results") for name in ("format-1", "format-1-13d81cb")
    }
    tab = visit(old | {"again": old["format-1"]})
    assert tab.inner_text("h1") == "These experiments have the same best score"
    for name, summary in old.items():
        if name != tab.get_by_label("Experiment", exact=True).input_value():
            choose(tab, "Experiment", name)
        assert tab.locator("#models tbody tr").count() == len(summary.models)
        assert tab.locator("#training .chart svg").count() >= 2
        assert "tuned against" in tab.inner_text("#tuning")


def test_a_summary_that_was_edited_by_hand_shows_what_it_still_can(browser, summary, tmp_path):
    edited = copy.deepcopy(summary)
    edited.laws[0].models.append("gone")
    (tmp_path / "page.html").write_text(page({"edited": edited}), encoding="utf-8")
    tab = browser.new_page()
    tab.goto((tmp_path / "page.html").as_uri())
    assert "cannot be shown" in tab.inner_text(".broken") and "w256" in tab.inner_text("#models")
    tab.close()


@pytest.mark.slow
def test_two_hundred_runs_make_a_small_page(visit, tmp_path):
    summary = simulate(tmp_path / "many", study(range(32, 832, 16)))
    tab = visit({"many": summary})
    assert len(summary.models) == 200
    assert (tmp_path / "page.html").stat().st_size < 2_000_000
    assert tab.evaluate("document.querySelectorAll('*').length") < 6000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("{}", "no format number"),
        ('{"format": 9}', "Upgrade"),
        ('{"format": 1}', "`models`"),
    ],
)
def test_a_file_that_is_no_summary_is_refused(tmp_path, text, message):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(LehrError, match=message):
        read_named([tmp_path])


def test_a_score_that_cannot_be_ranked_is_flagged_and_comes_last(visit, tmp_path):
    tab = visit({"one": without_curves(lossy(tmp_path / "study"))})
    answer = tab.inner_text("#answer")
    assert "w32 is the best," in answer and "cheat: its tokenizer loses 94.0%" in answer
    for _ in range(2):
        assert tab.locator("#models tbody th").last.inner_text() == "cheat loses text"
        tab.locator("#models").get_by_role("button", name="bits per byte").click()
    assert "not compared\ncheat's tokenizer loses" in tab.inner_text("#comparisons")
