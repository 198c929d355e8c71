"""What people ask any chat model. A fine-tune replays its parent's own replies to these.

Short questions on names, dates and numbers weigh most. They look like the questions of a user's data, and so are the
first that a tuned model answers with the wrong facts. None is in `evaluate/ordinary_chat.jsonl`, which checks that.
"""

from functools import cache
from itertools import zip_longest

from lehr.data.hashing import content_hash

# Each row has some forms of a prompt, and the subjects that go into them.
_KINDS = (
    (
        "Who founded {}?|When was {} founded?|Where is {} based?|What does {} make?|How many people work at {}?",
        "Toyota|IKEA|Nintendo|Amazon|Nokia|Lego|Boeing|Sony|Adidas|Netflix|Samsung|Intel|Fiat|Philips|Disney|Nestlé",
    ),
    (
        "What is the capital of {}?|How many people live in {}?|What's the currency of {} called?|Where is {}?",
        "Peru|Kenya|Sweden|India|Canada|Vietnam|Poland|Morocco|Chile|Greece|Mexico|Turkey|Nigeria|Ireland|Thailand",
    ),
    (
        "Who was {}?|When was {} born?|What is {} known for? Answer in one sentence.|Which country was {} from?",
        "Marie Curie|Mozart|Gandhi|Frida Kahlo|Isaac Newton|Cleopatra|Alan Turing|Jane Austen|Confucius|Charles Darwin",
    ),
    (
        "What is {}?|Explain {} to a child.|Define {} briefly.|Why does {} matter?|Tell me about {}.",
        "gravity|inflation|democracy|DNA|encryption|evaporation|insurance|jazz|an algorithm|a vaccine|a mortgage|wifi|"
        "a volcano|a sabbatical|a budget|recycling",
    ),
    (
        "How do I {}?|Give me one tip on how to {}.|How long does it take to {}?|What do I need to {}?",
        "boil an egg|learn the guitar|write a CV|choose a good password|plan a holiday|fix a flat tyre|sleep better|"
        "save money|train a puppy|grow tomatoes|run a meeting|back up a laptop|paint a room|book a cheap flight",
    ),
    (
        "Write a short poem about {}.|Tell me a joke about {}.|Write one sentence about {}.|Name three facts about {}.",
        "the sea|autumn|cats|trains|coffee|friendship|the moon|football|rain|robots|mountains|music|dogs|Mondays",
    ),
    (
        "How many {}?|Quick question: how many {}?",
        "players are on a football team|strings does a violin have|bones are in the human body|keys does a piano have|"
        "metres are in a kilometre|weeks are in a year|bits are in a byte|states does the USA have|"
        "degrees are in a circle|years are in a century|teeth does an adult have|cards are in a deck",
    ),
    (
        "What is the name of {}?|Name {}.|Do you know {}?",
        "the longest river in Africa|Harry Potter's owl|the red planet|the author of Moby-Dick|Batman's city|"
        "the smallest prime number|the currency of Japan|Sherlock Holmes's friend|the Greek god of the sea|"
        "the fastest land animal|the largest desert|Mickey Mouse's dog",
    ),
    (
        "What is {}?|Work out {}, step by step.",
        "17 + 26|9 times 12|144 divided by 6|15% of 80|100 - 37|the square root of 81|half of 250|2 to the power of 8",
    ),
    (
        'Translate "{}" into Spanish.|Translate "{}" into German.|Make this more formal: "{}"|'
        'Is this positive or negative? "{}"',
        "The meeting is off.|I love this song!|Can you send it today?|The food was cold.|Thanks a lot.|We got lost.",
    ),
    (
        "Write a Python function to {}.|How would I {} in JavaScript?",
        "reverse a string|sum a list|check whether a number is even|count the words in a text|sort names|read a file",
    ),
    (
        "{}",
        "Hi|Hello, how are you?|Who are you?|What can you do?|Thank you!|Good night.|I feel tired today.|"
        "What should I cook tonight?|Can you help me?|¿Cómo estás?|Bonjour, ça va ?|Was ist ein Regenbogen?|你好！",
    ),
)


@cache
def ordinary_prompts() -> tuple[str, ...]:
    """Return all the prompts. The kinds take turns, so the first few are varied too."""
    kinds = []
    for forms, subjects in _KINDS:
        prompts = [form.format(subject) for form in forms.split("|") for subject in subjects.split("|")]
        kinds.append(sorted(prompts, key=content_hash))
    return tuple(prompt for turn in zip_longest(*kinds) for prompt in turn if prompt)
