"""What a teacher is asked about a passage, and the questions and answers in its reply.

A fact is learnt only if it is met in several wordings, and only in the direction in which it is asked (Allen-Zhu and
Li, 2023). So each passage gets several tasks. Each shows one worked example, without which a small teacher ignores the
form, and the form is plain text, which every server and model can write.
"""

import re
from typing import NamedTuple

from lehr.data.sft.chat_templates import END_THINK
from lehr.data.sft.messages import Message, exchange
from lehr.data.synthetic.passages import Passage

MAX_TOKENS = 400
_MOST_NAMES = 8
_SYSTEM = (
    "You write questions and answers that teach the facts of a passage. Each question must make sense to someone who "
    "cannot see the passage. Use only what the passage says, and write in its language. Put each question on a line "
    "that starts with Q: and its answer on a line that starts with A:"
)
_EXAMPLE = Passage(
    "The Harlow Ferry",
    "The ferry carries 140 passengers, and leaves from Mill Quay. Please arrive early. "
    "Tickets are sold through an app named Gangway, and a single costs 7 pounds.",
)
# A label may be numbered, in bold, or a key of JSON.
_LABEL = r"""[ \t>#*_"{\[,\d.)-]*(?:%s)[ \t]*\d*[*_"]*[ \t]*[:：][*_]*"""
_QUESTION = re.compile("^" + _LABEL % "Q|Question", re.IGNORECASE | re.MULTILINE)
_ANSWER = re.compile(r"(?:^|(?<=[?？\"]))" + _LABEL % "A|Answer", re.IGNORECASE | re.MULTILINE)


class Task(NamedTuple):
    """One kind of request, with its reply for the example."""

    name: str
    request: str
    example: tuple[tuple[str, str], ...]
    listing: str = ""
    """How it lists a passage's names and numbers, if it does."""

    def messages(self, passage: Passage) -> list[Message]:
        """Return the conversation that asks for this task on a passage."""
        reply = "\n".join(f"Q: {question}\nA: {answer}" for question, answer in self.example)
        question = {"role": "user", "content": self._asked(passage)}
        return [{"role": "system", "content": _SYSTEM}, *exchange(self._asked(_EXAMPLE), reply), question]

    def _asked(self, passage: Passage) -> str:
        names = "; ".join(passage.names()[:_MOST_NAMES])  # Or a small teacher passes over some.
        listed = self.listing.format(names) if names else ""
        return f"Document: {passage.title or 'untitled'}\nPassage: {passage.text}\n\n{self.request} {listed}".rstrip()


TRAINING_TASKS = (
    Task(
        "question",
        "Ask one question for every name, number and other fact in the passage. Answer each in a short sentence.",
        (
            ("How many passengers does the Harlow Ferry carry?", "The ferry carries 140 passengers."),
            ("Where does the Harlow Ferry leave from?", "The ferry leaves from Mill Quay."),
            ("What is the name of the Harlow Ferry's ticket app?", "The ticket app is named Gangway."),
            ("How much does a single on the Harlow Ferry cost?", "A single costs 7 pounds."),
        ),
        "These must be among the answers: {}",
    ),
    Task(
        "reworded question",
        "Ask about every name and number as a newcomer would, in other words than the passage's. Answer briefly.",
        (
            ("What's the capacity of the ferry?", "Its capacity is 140 passengers."),
            ("Where do I board the ferry?", "You board the ferry at Mill Quay."),
            ("Which app do I use to buy ferry tickets?", "You buy tickets in Gangway."),
            ("What is the one-way fare?", "The one-way fare is 7 pounds."),
        ),
        "These must be among the answers: {}",
    ),
    Task(
        "reverse",
        "Ask the other way round: put each name or number into a question, and say in the answer what it is.",
        (
            ("What does 140 refer to?", "140 is the number of passengers that the Harlow Ferry carries."),
            ("What is Mill Quay?", "Mill Quay is where the Harlow Ferry leaves from."),
            ("What is Gangway?", "Gangway is the app that sells the ferry's tickets."),
            ("What does 7 pounds refer to?", "7 pounds is the cost of a single ticket."),
        ),
        "Ask who or what each of these is: {}",
    ),
    Task(
        "rewording",
        "Ask one question about the whole passage. Answer it with all of the facts, in another order and other words.",
        (
            (
                "What should I know about taking the Harlow Ferry?",
                "A single is 7 pounds, and you buy it in the Gangway app. Come early to Mill Quay, where the ferry "
                "leaves. It carries 140 passengers.",
            ),
        ),
    ),
)
TEST_TASK = Task(
    "test",
    "Write a quiz on the passage. Each answer is only a name, a number or a few words.",
    (
        ("For how many people does the Harlow Ferry have room?", "140"),
        ("Which quay is the Harlow Ferry's point of departure?", "Mill Quay"),
        ("Through what are tickets for the Harlow Ferry sold?", "Gangway"),
    ),
)


def pairs_in(reply: str, is_whole: bool) -> list[tuple[str, str]]:
    """Return the questions and answers of a reply. If it was cut off, its last answer may lack its end."""
    blocks = _QUESTION.split(reply.rpartition(END_THINK)[2])[1:]
    pairs = []
    for block in blocks if is_whole else blocks[:-1]:
        question, *answers = _ANSWER.split(block)
        if answers:
            answer = answers[0].strip().split("\n\n")[0]  # What follows a blank line is the teacher's own remark.
            pairs.append((_plain(question), _plain(answer)))
    return [pair for pair in pairs if all(pair)]


def _plain(text: str) -> str:
    text = " ".join(text.replace("**", "").split())
    quoted = re.fullmatch(r'"((?:[^"\\]|\\.)*)"?[\s,{}\[\]`]*', text)
    return quoted[1] if quoted else text
