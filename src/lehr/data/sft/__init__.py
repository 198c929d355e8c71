"""From a fine-tune's files to token ids with a loss mask. Read examples.py first: its `Encoder` uses all the rest.

From a record to messages, with no tokenizer:

- samples.py reads the records, counts those that give no example, and says which are held out.
- shapes.py finds the conversation in a record, whichever of the usual shapes that has.
- messages.py puts a conversation's turns and tools, however a data set spells them, into one form.

From messages to labelled tokens, with no knowledge of files:

- chat_templates.py runs a template, and gives it roles, reasoning and tool calls as it wants them.
- chat.py is a template with its tokenizer. Generation, evaluation and exports use it too.
- labels.py finds the replies in what the template wrote, and checks that no part of a record was lost.
- span_tokenizer.py gives the ids of text of which some spans carry loss.

preferences.py has the shapes and the encoder of preference pairs, and prompts.py those of prompts without replies.
answers.py finds a right answer in a reply, and ordinary_prompts.py has what a fine-tune replays.
"""
