"""Which `runtime` each model gets."""

import pytest
from media.material import write_media
from tuning_helpers import save_tokenizer

from lehr.commands.smoke import write_trial
from lehr.errors import LehrError
from lehr.model.transformer import Transformer
from lehr.params.load import check_params
from lehr.params.model import Shape
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project

PAIRS = {"pairs": "data/pairs.jsonl"}
SHARDED = {"parallelism": "fsdp", "devices": 2, "mirror": "backup"}


def runtimes(params):
    return {name: entry.runtime.chosen() for _, name, entry in params.models()}


def parallelism(plan, name):
    return plan.specs[f"models/{name}"].runtime.parallelism


def test_a_runtime_passes_down_a_chain_and_is_overridden_key_by_key():
    params = check_params(
        {
            "runtime": {"log_every": 1, "threads": 1, "environment": {"A": 1}},
            "defaults": {"runtime": {"threads": 2, "time": 5}},
            "runs": {"trunk": {"runtime": SHARDED | {"time": 6, "environment": {"B": 2}}}, "other": {}},
            # Each of these comes before its parent.
            "sft": {"tuned": {"from": "cooled", **PAIRS, "runtime": {"mirror": None, "environment": {"B": 3}}}},
            "cooldowns": {"cooled": {"from": "later", "tokens": 1, "runtime": None}},
            "phases": {"later": {"from": "trunk", "runtime": {"devices": 4}}},
        }
    )
    other = {"log_every": 1, "threads": 2, "time": 5, "environment": {"A": "1"}}
    trunk = other | SHARDED | {"time": 6, "environment": {"A": "1", "B": "2"}}
    later = trunk | {"devices": 4}
    tuned = later | {"environment": {"A": "1", "B": "3"}}
    del tuned["mirror"]
    assert runtimes(params) == {"other": other, "trunk": trunk, "later": later, "cooled": later, "tuned": tuned}


def test_defaults_reach_the_fine_tune_of_a_downloaded_model_and_not_the_model():
    params = check_params(
        {
            "defaults": {"runtime": {"devices": 2, "time": 5}},
            "pretrained": {"base": {"from": "me/base", "runtime": {"time": 6}}},
            "sft": {"tuned": {"from": "base", **PAIRS}},
        }
    )
    assert runtimes(params) == {"base": {"time": 6}, "tuned": {"devices": 2, "time": 6}}


def test_fsdp_is_not_passed_to_a_model_that_cannot_be_sharded(sandbox):
    write_media(sandbox.root / "data")
    sandbox.set(
        sources={"pictures": {"path": "data/pictures", "kind": "image"}},
        media={"image": {"size": 16}},
        runs={"small": {"runtime": SHARDED}, "trits": {"model": {"weights": "ternary"}, "runtime": SHARDED}},
        phases={"sees": {"from": "small", "mixture": {"pictures": 1}}, "reads": {"from": "sees"}},
        cooldowns={"cooled": {"from": "sees", "tokens": 128}},
        sft={
            "eight": {"from": "small", "method": "full", "moments": "8bit", **PAIRS},
            "voted": {"from": "trits", "method": "full", **PAIRS},
            "plain": {"from": "small", **PAIRS},
        },
    )
    plan = make_plan(sandbox.project)
    trial = write_trial(sandbox.project)
    for each in (plan, make_plan(Project(trial, trial / ".work"))):
        assert {name for name in each.models if parallelism(each, name) == "fsdp"} == {"small", "trits", "plain"}
    assert plan.specs["models/cooled"].runtime.chosen() == {"threads": 1, "devices": 2, "mirror": "backup"}
    sandbox.set(runs={"small": {"runtime": {"parallelism": "ddp"}}}, phases={"sees": {"runtime": SHARDED}})
    with pytest.raises(LehrError, match=r"sees: runtime\.parallelism"):
        make_plan(sandbox.project)


def test_fsdp_is_not_passed_to_what_starts_from_a_ternary_model_in_a_folder(sandbox):
    save_tokenizer(sandbox.root / "trits")
    Transformer(Shape(layers=1, width=32, heads=2, context=32, weights="ternary"), 320).save(sandbox.root / "trits")
    sandbox.set(defaults={"runtime": SHARDED}, pretrained={"trits": {"from": "trits"}})
    sandbox.set(sft={"voted": {"from": "trits", "method": "full", **PAIRS}}, phases={"read": {"from": "trits"}})
    plan = make_plan(sandbox.project)
    for name in ("voted", "read"):
        assert (parallelism(plan, name), plan.specs[f"models/{name}"].runtime.devices) == ("ddp", 2)
        assert any(warning.startswith(f"{name} uses ddp") for warning in plan.warnings)


def test_an_empty_runtime_takes_nothing_away():
    params = check_params({"runtime": {"threads": 2}, "runs": {"a": {"runtime": None}}})
    assert runtimes(params) == {"a": {"threads": 2}}


def test_hosts_are_not_passed_to_a_model_on_another_number_of_nodes():
    cluster = {"nodes": 3, "hosts": ["a", "b", "c"]}
    cooldowns = {"two": {"runtime": {"nodes": 2}}, "one": {"runtime": {"nodes": 1}}, "all": {}}
    cooldowns = {name: {"from": "trunk", "tokens": 1, **entry} for name, entry in cooldowns.items()}
    found = runtimes(check_params({"runs": {"trunk": {"runtime": cluster}}, "cooldowns": cooldowns}))
    assert (found["two"], found["one"].get("nodes", 1), found["all"]) == ({"nodes": 2}, 1, cluster)


@pytest.mark.parametrize("runtime", [{"devics": 2}, {"devices": 0}, {"trackers": ["paper"]}])
def test_a_fault_in_an_inherited_runtime_is_reported_once_where_it_is_written(runtime):
    values = {
        "runs": {"trunk": {}},
        "phases": {"later": {"from": "trunk", "runtime": runtime}},
        "cooldowns": {"cooled": {"from": "later", "tokens": 1}},
    }
    with pytest.raises(LehrError) as error:
        check_params(values)
    (line,) = str(error.value).splitlines()
    assert line.startswith("params.yaml: phases.later.runtime.")


def test_inheriting_changes_no_fingerprint(sandbox):
    sandbox.set(cooldowns={"cooled": {"from": "small", "tokens": 128}}, sft={"tuned": {"from": "cooled", **PAIRS}})
    sandbox.set(exports={"tuned": {"from": "tuned"}})
    before = make_plan(sandbox.project).specs
    after = make_plan(sandbox.set(runs={"small": {"runtime": SHARDED}}).project).specs
    assert after["models/tuned"].runtime.parallelism == "fsdp"
    assert [spec.essence() for spec in after.values()] == [spec.essence() for spec in before.values()]
