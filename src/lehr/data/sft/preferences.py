"""The pairs of a DPO stage, as token ids with loss masks."""

from collections.abc import Sequence
from dataclasses import dataclass

from lehr.data.corpus.split import content_hash
from lehr.data.sft.chat import adds_bos
from lehr.data.sft.labels import Labelled
from lehr.data.sft.messages import is_taught
from lehr.data.sft.pair_shapes import Conversation
from lehr.data.sft.pairs import BaseEncoder, Example
from lehr.data.sft.split import Content, sides_of
from lehr.data.sft.taught import Unteachable
from lehr.data.tokenizer.text_tokenizer import Tokenizer
from lehr.params.tuning import Dpo


@dataclass(frozen=True)
class PreferencePair:
    """A prompt with its better reply, and the same prompt with its worse one."""

    chosen: Example
    rejected: Example

    @property
    def key(self) -> int:
        """The hash of its prompt."""
        return self.chosen.key

    @property
    def sides(self) -> tuple[Example, Example]:
        """The better and the worse."""
        return self.chosen, self.rejected


class PreferenceEncoder(BaseEncoder[PreferencePair]):
    """Turns files into the pairs of a DPO stage. A reply may be empty, which teaches when not to fall silent."""

    def __init__(self, settings: Dpo, tokenizer: Tokenizer, limit: int) -> None:
        super().__init__(settings, tokenizer, limit)
        self.bos = self.bos or adds_bos(tokenizer)  # The reference must read its prompts as the model has so far.

    def _items(self, content: Content, where: str, sides: Sequence[Labelled]) -> list[PreferencePair]:
        if any(len(labelled.sequences) > 1 for labelled in sides):
            raise Unteachable("one side has several replies, and the chat template drops parts of the earlier")
        key = content_hash(content.question())
        chosen, rejected = (
            Example.of(*labelled.sequences[0], where, key, side.last_question())
            for side, labelled in zip(sides_of(content), sides, strict=True)
        )
        return [PreferencePair(chosen, rejected)]

    def _encode_conversation(self, conversation: Conversation) -> Labelled:
        """TRL counts what a template writes after a reply's end marker, often a line break, as part of the reply."""
        labelled = super()._encode_conversation(conversation)
        ids, loss = labelled.sequences[-1]
        whole, _ = self.chat.spans.encode(self.chat.write(conversation.messages, tools=conversation.tools), [])
        if whole[: len(ids)] == ids and is_taught(conversation.messages[-1]):
            labelled.sequences[-1] = (whole, loss + [True] * (len(whole) - len(ids)))
        return labelled
