"""Examples for supervised fine-tuning (SFT). Read pairs.py first: it uses the rest to give token ids with a loss mask.
preferences.py does the same for the pairs of DPO, whose shapes preference_shapes.py tells.

From a record to text, with no tokenizer:

- example_reader.py reads the records, and counts those that give no example.
- pair_shapes.py tells a record's shape, and gives a prompt and its completion, or a conversation.
- messages.py puts a conversation's turns and tools, however a data set spells them, into one form.
- split.py says which records are held out.

From a conversation to labelled tokens, with no knowledge of files:

- chat.py is a chat template with its tokenizer. chat_templates.py has the default templates, and runs Jinja.
- dialect.py finds out how a template wants roles, reasoning and tool calls, and gives them to it so.
- labels.py finds the replies in what the template wrote, with the help of the marks that parts.py puts on messages.
- span_tokenizer.py gives the ids of text of which some spans carry loss.
- taught.py is the check that a record's parts came through the template and the tokenizer.
"""
