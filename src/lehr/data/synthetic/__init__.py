"""Examples that a teacher model writes from documents.

- `passages` cuts documents into what the teacher is shown, and tells whether a passage supports an answer.
- `prompts` has what the teacher is asked about each passage, and reads the pairs out of its replies.
- `server` asks a teacher behind OpenAI's API.
- `examples` keeps the supported pairs, and sets the test questions apart from them.
"""
