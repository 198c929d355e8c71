"""Examples from documents: what is kept, the teacher's server, and the stages that read the result."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import write_jsonl
from tuning_helpers import tiny_native, with_base, with_four_bits

from lehr.data.io import network
from lehr.data.sft.answers import contains
from lehr.data.sft.chat_templates import CHATML
from lehr.data.synthetic.passages import Corpus, passages_of
from lehr.data.synthetic.prompts import pairs_in
from lehr.data.synthetic.server import Reply, Server
from lehr.errors import LehrError
from lehr.params.synthetic import Synthetic
from lehr.pipeline.engines import check
from lehr.pipeline.plan.build import make_plan

ROOMS = {"Alder": 311, "Birch": 472, "Cedar": 583, "Damson": 694, "Elm": 705, "Fir": 816, "Hazel": 927, "Larch": 138}
PLEASE = "Please leave it as you would like to find it, and close all of the windows when you go home for the night."
GUIDE = "Rooms\n\n" + "\n\n".join(f"The room {name} has {seats} seats. {PLEASE}" for name, seats in ROOMS.items())
FIRM = "The firm was founded in 1,987 by Oda Vik, in a garage. The chief executive is Max Oko. Staff get 33 days off."


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("It was founded in 1987.", "1987", True),
        ("It was founded in 1987.", "19", False),
        ("1,250 euros", "1250", True),
        ("about 3.5 kg", "3", False),
        ("It is -5.", "5", False),
        ("12-5", "5", True),
        ("the GALLEY's menu", "The Galley", True),
        ("Moats", "Moat", False),
        ("a cat", "A", False),
        ("(A) yes", "A", True),
        ("总部在北京。", "北京", True),
        ("राजधानी दिल्ली है", "दिल", False),
        ("Tromsø̈ or Zu\u0308rich", "Zürich", True),
        ("x <= y", "<=", True),
        ("It is C#.", "C++", False),
        ("She got a B+.", "B-", False),
        ("a well-known firm", "known", True),
        ("答案是-5", "-5", True),
        ("It is –5, or .5", "5", False),
        ("It costs $18.00.", "18", True),
        ("2.50 at 7:30", "2.5 at 07:30", True),
        ("100", "1", False),
        ("서울입니다", "서울", True),
    ],
)
def test_a_reply_contains_an_answer_as_whole_words(reply, answer, expected):
    assert contains(reply, answer) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Q: Who?\nA: Oda.\nQ: When?\nA: 1987.",
        "Sure!\n\n1. **Question:** Who?\n   **Answer:** Oda.\n\n2. **Question:** When?\n   **Answer:** 1987.\n\nMore?",
        "<think>\nQ: no\nA: no\n</think>\nQ1: Who? A1: Oda.\r\nQ2: When? A2: 1987.",
        '[\n{"question": "Who?", "answer": "Oda."},\n{"question": "When?", "answer": "1987."}\n]',
    ],
)
def test_pairs_are_read_in_the_forms_that_models_write(text):
    assert pairs_in(text, is_whole=True) == [("Who?", "Oda."), ("When?", "1987.")]
    assert pairs_in(text, is_whole=False) == [("Who?", "Oda.")]


@pytest.mark.parametrize(
    ("question", "answer", "key"),
    [
        ("Who founded the firm?", "It was founded by Oda Vik.", "Oda Vik"),
        ("When was the firm founded?", "1987", "1987"),
        ("When was the firm founded?", "It was founded in 1978.", False),
        ("Who is the chief executive?", "Oda Vik is the chief executive.", False),
        ("Who is the chief executive?", "Max Oko, who lives in Paris.", False),
        ("Why a garage?", "Offices were expensive back then.", False),
        ("Where did the firm start?", "a garage", "garage"),
    ],
)
def test_only_what_the_passage_says_is_kept(question, answer, key):
    corpus = Corpus([*passages_of(FIRM), *passages_of(GUIDE.replace("Please", "In a way, please"))])
    passage = corpus.passages[0]
    assert (corpus.supports(passage, question, answer) and corpus.key(passage, question, answer)) == key


@pytest.mark.parametrize(
    ("text", "question", "right", "key", "wrong"),
    [
        (
            "We pay a daily allowance for meals of up to\n45 euros. Rooms cost 90.",
            "What is the allowance for meals?",
            "It is 45 euros.",
            "45",
            "It is 90.",
        ),
        (
            "Our company doctor is Dr. Okafor.",
            "Who is the doctor?",
            "The doctor is Dr. Okafor.",
            "Okafor",
            "It is Dr. Miller.",
        ),
        (
            "Die Firma Nordwind wurde 1987 von Oda Vik in der Stadt Kiel gegründet.",
            "In welchem Jahr entstand das Unternehmen?",
            "Im Jahr 1987.",
            "1987",
            "Im Jahr 1978.",
        ),
        ("公司的创始人是王小明。总部位于杭州市西湖区。", "公司的创始人是谁？", "王小明", "王小明", "李大明"),
        (
            "公司的创始人是王小明。总部位于杭州市西湖区。",
            "总部位于哪里？",
            "杭州市西湖区",
            "杭州市西湖区",
            "北京市西城区",
        ),
        ("본사는 부산에 있습니다. 대표는 김민수입니다.", "대표는 누구입니까?", "김민수", "김민수", "이철호"),
    ],
)
def test_support_is_judged_in_other_layouts_and_languages(text, question, right, key, wrong):
    corpus = Corpus(passages_of(text))
    (passage,) = corpus.passages
    assert corpus.supports(passage, question, right) and not corpus.supports(passage, question, wrong)
    assert corpus.key(passage, question, right) == key


RULES = (
    "Dogs are not allowed in the lab, but cats are allowed. The firm doesn't pay for taxis. Staff may work from home. "
    "Meals must not exceed 45 euros. Guests may never enter the archive, which opens at 9. Room No. 5 has a piano."
)


@pytest.mark.parametrize(
    ("text", "question", "right", "wrong"),
    [
        (RULES, "Are dogs allowed?", "No, dogs are not allowed in the lab.", "Yes, dogs are allowed in the lab."),
        (RULES, "Which pets are allowed in the lab?", "Cats.", "Dogs."),
        (RULES, "What is not allowed in the lab?", "Dogs.", "Cats aren't allowed."),
        (RULES, "Are cats banned?", "No, cats are allowed.", "Cats are never allowed."),
        ("Do not smoke, eat or drink.", "What is the rule?", "You may not eat.", "You may smoke."),
        (RULES, "What is the rule on taxis?", "The firm does not pay for them.", "The firm pays for them."),
        (RULES, "Where may staff work?", "They may work from home.", "They may not work from home."),
        (RULES, "What is the limit for meals?", "At most 45 euros.", "Meals must exceed 45 euros."),
        (RULES, "When does the archive open?", "It opens at 9.", "It never opens at 9."),
        (RULES, "Which room has a piano?", "Room 5.", "Room 5 has no piano."),
        (
            RULES,
            "What are the rules?",
            "Staff may work from home. Guests cannot enter the archive.",
            "Dogs are not allowed in the lab. Guests may enter the archive.",
        ),
        ("Die Firma zahlt Taxis nicht.", "Was gilt?", "Die Firma zahlt keine Taxis.", "Die Firma zahlt Taxis."),
        ("A sede fica no Porto. Não há filiais.", "Onde fica a sede?", "Porto", "A sede não fica no Porto."),
        ("实验室不允许带狗。", "有什么规定？", "实验室不允许带狗。", "实验室允许带狗。"),
    ],
)
def test_a_dropped_or_an_added_not_is_not_supported(text, question, right, wrong):
    corpus = Corpus(passages_of(text))
    (passage,) = corpus.passages
    assert corpus.supports(passage, question, right) and not corpus.supports(passage, question, wrong)


@pytest.mark.parametrize("text", [GUIDE, "word " * 3000, "字" * 2000, "Short.", "a\n\n\n\nb\r\n\r\n" * 200])
def test_passages_are_short_and_lose_no_text(text):
    passages = [passage.text for passage in passages_of(text)]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert max(len(passage.encode()) for passage in passages) < 900


class Teacher(BaseHTTPRequestHandler):
    """Answers from the passage, with one invented pair. `failures` are sent first."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers.get("Authorization"), body))
        status, headers, text = server.failure(body) or (200, {}, None)
        if text is None:
            asked = body["messages"][-1]["content"]
            name, seats = re.search(r"room (\w+) has (\d+)", asked).groups()
            written = f"Q: What does {name} seat?\nA: {seats}"
            if "quiz" not in asked:
                written += (
                    f"\nQ: How many seats are in {name}, take {'abc'[body.get('seed', 0) % 3]}?\nA: It has {seats}."
                )
                written += f"\nQ: What is the size of {name}?\nA: It has 9999 seats."
            text = json.dumps({"choices": [{"message": {"content": written}, "finish_reason": "stop"}]})
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def teacher(monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as server:
        server.requests, server.failure = [], lambda body: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(teacher, **settings):
    server = Server(Synthetic(source="guide", teacher=teacher.url, **settings))
    return server.ask([{"role": "user", "content": "The room Elm has 7 seats. quiz"}], seed=1)


def test_a_busy_server_is_asked_again_no_sooner_than_it_says(teacher, monkeypatch):
    waits, failures = [], [(503, {}, "loading"), (429, {"Retry-After": "7"}, "slow down")]
    monkeypatch.setattr("time.sleep", waits.append)
    teacher.failure = lambda body: failures.pop() if failures else None
    assert ask(teacher) == Reply("Q: What does Elm seat?\nA: 7", True)
    assert waits[0] == 7 and 0 < waits[1] < 1 and teacher.requests[0][0] == "/v1/chat/completions"


@pytest.mark.parametrize(
    "failure",
    [
        (401, {}, "bad key sk-secret"),
        (429, {}, "insufficient_quota"),
        (404, {}, "no model"),
        (307, {"Location": "/x"}, ""),
        (200, {}, "<html>"),
    ],
)
def test_what_cannot_pass_is_not_retried_and_shows_no_key(teacher, monkeypatch, failure):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    teacher.failure = lambda body: failure
    with pytest.raises(LehrError, match=f"HTTP {failure[0]}") as error:
        ask(teacher, key_variable="MY_KEY")
    assert [key for _, key, _ in teacher.requests] == ["Bearer sk-secret"] and "sk-secret" not in str(error.value)


def test_a_model_that_the_server_lacks_is_named_with_the_way_to_get_it(teacher):
    error = {"error": {"message": "model 'tiny:1b' not found", "type": "api_error"}}
    teacher.failure = lambda body: (404, {}, json.dumps(error))
    with pytest.raises(LehrError, match=r"404: model 'tiny:1b' not found\. .*`ollama pull tiny:1b`"):
        Server(Synthetic(source="a", teacher=teacher.url, model="tiny:1b")).ask([])


def test_an_option_that_a_server_refuses_is_left_out(teacher):
    teacher.failure = lambda body: (400, {}, "unknown") if "reasoning_effort" in body else None
    assert ask(teacher).is_whole and teacher.requests[-1][2]["seed"] == 1


def test_the_usual_key_and_local_text_do_not_travel_where_they_should_not(teacher, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-usual")
    monkeypatch.setenv("http_proxy", teacher.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    ask(teacher)
    assert teacher.requests[0][:2] == ("/v1/chat/completions", "Bearer sk-usual")  # A proxy is sent the whole URL.
    keys = [Server(Synthetic(source="a", teacher=f"{scheme}://teacher.invalid")).key for scheme in ("http", "https")]
    assert keys == ["", "sk-usual"]


def knowledge(sandbox, teacher, **synthetic):
    with_base(sandbox, "llama", pairs="synthetic://questions", validation=0, epochs=1, chat=True, replay=0)
    (sandbox.root / "data/guide.md").write_text(GUIDE)
    facts = {"task": "generate", "path": "synthetic://questions", "prompt": "{question}", "passage": "{passage}"}
    return sandbox.set(
        sources={"guide": {"path": "data/guide.md", "validation": 0.2}},
        synthetic={"questions": {"source": "guide", "teacher": teacher, "pairs": "data/own.jsonl"} | synthetic},
        evals={"facts": facts | {"chat": True, "max_tokens": 4}},
        report={"sample_tokens": 2},
    )


def rows_of(sandbox, name):
    return list(map(json.loads, (sandbox.results / "synthetic/questions" / name).read_text().splitlines()))


def test_documents_become_pairs_and_a_test_that_nothing_trains_on(sandbox, teacher):
    knowledge(sandbox, teacher.url).set(sources={"guide": {"validation": 0}})
    sandbox.set(
        exports={"out": {"from": "tuned", "formats": ["gguf"], "quantize": "q8_0", "scored_bytes": 500}}
    ).build()
    pairs, test = rows_of(sandbox, "pairs.jsonl"), rows_of(sandbox, "test/questions.jsonl")
    assert {row["question"]: row["answer"] for row in test} == {
        f"What does {n} seat?": str(s) for n, s in ROOMS.items()
    }
    assert {row["completion"] for row in pairs} == {f"It has {seats}." for seats in ROOMS.values()}
    assert len({row["prompt"] for row in pairs}) == len(pairs)
    summary = sandbox.read("summary.json")
    assert summary["synthetic"]["questions"]["dropped"].keys() == {"a repeat", "a test question", "not supported"}
    tuned = summary["models"]["tuned"]
    assert tuned["evals"]["facts"]["unseen"] == tuned["against_parent"]["open_book"]["facts"]["unseen"] == len(ROOMS)
    assert summary["exports"]["out"]["gguf"]["accuracy"]["facts"]["items"] == len(ROOMS)
    assert "retrieval would serve" in (sandbox.results / "scaling.md").read_text()
    assert "Alder" not in json.dumps(summary)
    assert "PARAMETER temperature 0\n" in (sandbox.results / "exports/out/Modelfile").read_text()

    # An edited copy takes the teacher's place, and new test questions train nothing again.
    asked = len(teacher.requests)
    write_jsonl(sandbox.root / "data/own.jsonl", pairs[:-1])
    write_jsonl(sandbox.root / "data/test.jsonl", test)
    sandbox.set(exports=None, synthetic={"questions": {"test": "data/test.jsonl"}}).build()
    assert rows_of(sandbox, "pairs.jsonl") == pairs[:-1] and len(teacher.requests) == asked
    write_jsonl(sandbox.root / "data/test.jsonl", [{"question": "Seats in Fir?", "answer": 816}])
    assert sandbox.build() == {"synthetic/questions", "evals/base", "evals/tuned", "report"}
    assert "Fir has 816" in rows_of(sandbox, "test/questions.jsonl")[0]["passage"]


def test_a_stopped_stage_and_a_new_document_ask_only_for_what_is_missing(sandbox, teacher):
    knowledge(sandbox, teacher.url, parallel=1, rounds=1).set(sources={"guide": {"validation": 0}})
    teacher.failure = lambda body: (404, {}, "gone") if len(teacher.requests) > 20 else None
    with pytest.raises(LehrError, match=r"synthetic\.questions: .*404"):
        sandbox.build("synthetic/questions")
    teacher.failure, teacher.requests[:] = lambda body: None, []
    sandbox.build("synthetic/questions")
    assert 5 * len(ROOMS) - 20 <= len(teacher.requests) <= 5 * len(ROOMS) - 18  # Some may have been on their way.
    teacher.requests.clear()
    (sandbox.root / "data/guide.md").write_text(f"{GUIDE}\n\nThe room Oak has 249 seats. {PLEASE} {PLEASE}")
    sandbox.build("synthetic/questions")
    assert len(teacher.requests) == 5


def test_the_whole_path_runs_in_four_bits(sandbox, teacher):
    params = knowledge(sandbox, teacher.url).set(sources={"guide": {"validation": 0}}).params
    with_four_bits(sandbox).set(**params).set(sft={"tuned": {"quantize": "nf4", "replay": 0.2}})
    sandbox.set(
        exports={"out": {"from": "tuned", "formats": ["gguf"], "quantize": "q8_0", "scored_bytes": 500}}
    ).build()
    assert sandbox.facts("models/tuned")["pace"]["replayed"] > 0
    assert sandbox.facts("exports/out")["gguf"]["accuracy"]["facts"]["items"] == len(ROOMS)


def own_pairs(sandbox, wordings):
    rows = [
        {"prompt": f"{wording} seats has {name}?", "completion": f"It has {seats} seats."}
        for name, seats in ROOMS.items()
        for wording in ("How many", "What number of", "Say, how many")[:wordings]
    ]
    write_jsonl(sandbox.root / "data/own.jsonl", rows)


@pytest.mark.parametrize(("wordings", "tested"), [(3, len(ROOMS)), (2, 0)])
def test_own_pairs_spare_a_test_question_only_where_others_teach_its_fact(sandbox, wordings, tested):
    own_pairs(knowledge(sandbox, "http://127.0.0.1:1/v1"), wordings)
    sandbox.build()
    assert len(rows_of(sandbox, "pairs.jsonl")) == 2 * len(ROOMS)
    assert len(rows_of(sandbox, "test/questions.jsonl")) == tested
    scores = sandbox.read("summary.json")["models"]["tuned"]["evals"]
    assert scores["guide"]["bpb"] is None, "the source's held-out text was taught too"


@pytest.mark.parametrize("wordings", [0, 2, 3])
def test_the_plan_warns_of_a_retraining_only_if_the_pairs_change(sandbox, teacher, wordings):
    def warns_and_trains():
        restart = check(sandbox.project)[1]["models/tuned"].restart
        return bool(restart), "models/tuned" in sandbox.build("models/tuned")

    knowledge(sandbox, teacher.url, test="data/test.jsonl", rounds=1).set(sources={"guide": {"validation": 0}})
    if wordings:
        own_pairs(sandbox, wordings)
    sandbox.build("models/tuned")
    write_jsonl(sandbox.root / "data/test.jsonl", [{"question": "Seats in Fir?", "answer": 816}])
    if wordings:  # With three, the pairs that were set aside come back.
        assert warns_and_trains() == (wordings == 3, wordings == 3)
    sandbox.build("models/tuned")
    write_jsonl(sandbox.root / "data/test.jsonl", [{"question": "Seats in Elm?", "answer": 705}])
    assert warns_and_trains() == (False, False)
    own_pairs(sandbox, 1)
    assert warns_and_trains() == (True, True)


def test_own_files_are_read_as_spreadsheets_save_them(sandbox):
    knowledge(sandbox, None, pairs="data/own.csv", test="data/test.csv", encoding="cp1252")
    (sandbox.root / "data/own.csv").write_bytes("Question;Answer\r\nSeats in Élm?;705\r\n".encode("cp1252"))
    (sandbox.root / "data/test.csv").write_text("question,answer\nSeats in Fir?,\"['816', 'many']\"\n")
    sandbox.build("synthetic/questions")
    assert rows_of(sandbox, "pairs.jsonl") == [{"prompt": "Seats in Élm?", "completion": "705"}]
    assert rows_of(sandbox, "test/questions.jsonl")[0]["answer"] == ["816", "many"]


def test_a_refused_passage_is_left_out_and_is_asked_again_later(sandbox, teacher):
    knowledge(sandbox, teacher.url, rounds=1).set(sources={"guide": {"validation": 0}})
    is_refused = lambda body: len(teacher.requests) > 1 and "Fir has" in str(body)  # noqa: E731
    teacher.failure = lambda body: (400, {}, "filtered") if is_refused(body) else None
    sandbox.build("synthetic/questions")
    assert sandbox.facts("synthetic/questions")["untaught_passages"] == 1
    teacher.failure = lambda body: None
    sandbox.set(synthetic={"questions": {"parallel": 2}}).build("synthetic/questions")
    assert sandbox.facts("synthetic/questions")["untaught_passages"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sft": {"tuned": {"pairs": "synthetic://questions/test"}}}, r"sft\.tuned\.pairs: nothing may train"),
        ({"sft": {"tuned": {"pairs": "synthetic://question"}}}, r"sft\.tuned\.pairs: .*'questions'"),
        ({"synthetic": {"questions": {"teacher": "tuned"}}}, "start from each other"),
        ({"synthetic": {"questions": {"teacher": "qwen3:8b"}}}, r"questions\.teacher: .*`model`"),
        ({"synthetic": {"questions": {"teacher": None}}}, r"questions\.pairs: data/own\.jsonl"),
        ({"synthetic": {"questions": {"source": "guid"}}}, r"questions\.source: .*'guide'"),
    ],
)
def test_the_plan_names_a_wrong_setting(sandbox, changes, message):
    with pytest.raises(LehrError, match=message):
        make_plan(knowledge(sandbox, "http://127.0.0.1:1/v1").set(**changes).project)


def with_own_teacher(sandbox):
    """A teacher of random weights writes no pair, which is how the stage shows that it has asked one."""
    knowledge(sandbox, "wise", limit=1, rounds=1)
    tiny_native(context=2048).save(sandbox.root / "base")
    (sandbox.root / "base/chat_template.jinja").write_text(CHATML)
    return sandbox.set(sft={"wise": {"from": "base", "pairs": "data/pairs.jsonl", "stop_after": 1, "replay": 0}})


def test_a_model_of_the_project_can_teach_and_is_loaded_once(sandbox, monkeypatch):
    def write(model, completions, *_):
        for completion in completions:
            completion.ids, completion.stop = tokenizer.encode("Q: Seats in Alder?\nA: It has 311."), 0
        models.append(model)
        if len(models) > 1:  # The first call wrote the test.
            completion.ids = tokenizer.encode("Q: What does Alder seat?\nA: It has 311.")

    from lehr.data.tokens.tokenizer import Tokenizer

    tokenizer = Tokenizer(with_own_teacher(sandbox).set(sources={"guide": {"validation": 0}}).root / "base")
    models = []
    monkeypatch.setattr("lehr.pipeline.stages.synthetic.complete", write)
    sandbox.build("synthetic/questions")
    assert len(models) == 2 and models[0] is models[1]
    assert [row["completion"] for row in rows_of(sandbox, "pairs.jsonl")] == ["It has 311."]


@pytest.mark.slow
def test_dvc_builds_a_teacher_that_it_cannot_know_of(sandbox):
    assert "no pair is left" in with_own_teacher(sandbox).dvc("repro", "synthetic@questions", ok=False)
    assert "wise" in sandbox.weights()


@pytest.mark.slow
def test_both_engines_run_it_and_peek_shows_it(sandbox, teacher):
    knowledge(sandbox, teacher.url).set(sources={"guide": {"validation": 0}}).dvc("repro")
    before = sandbox.builds()
    sandbox.snakemake()
    assert not sandbox.built_since(before)
    assert (
        json.loads(sandbox.lehr("peek", "synthetic://questions", "--limit", "1")) == rows_of(sandbox, "pairs.jsonl")[0]
    )
    assert "It has 311." in sandbox.lehr("examples", "tuned")
