"""The generator `needles`: numbers hidden in a long text, after RULER (Hsieh et al., 2024)."""

import random
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PositiveInt

from rlvr.data.config import Source
from rlvr.data.generators.haystack import Haystack, context_of
from rlvr.data.generators.questions import passages_of, read_questions
from rlvr.data.generators.tokens import token_counter
from rlvr.errors import RunError
from rlvr.types import Task, derive_seed

COLOURS = ["amber", "black", "blue", "brown", "golden", "green", "grey", "orange", "pink", "red", "white"]
ANIMALS = [
    "badger",
    "camel",
    "dog",
    "eagle",
    "fox",
    "goat",
    "horse",
    "lion",
    "owl",
    "rabbit",
    "tiger",
    "wolf",
]
NAMES = [f"{colour} {animal}" for colour in COLOURS for animal in ANIMALS]

# A filler sentence has one of each.
PEOPLE = ["A baker", "A farmer", "A painter", "The doctor", "The miller", "The teacher", "Our neighbour"]
DEEDS = ["walked past", "waited near", "talked about", "looked at", "wrote about", "came back from"]
PLACES = ["the bridge", "the market", "the harbour", "the library", "the orchard", "the station"]
TIMES = ["at dawn", "before lunch", "in the rain", "last spring", "after dark", "for a while"]


def needles(
    key: str,
    tokens: PositiveInt,
    tokenizer: str,
    count: PositiveInt = 500,
    seed: int = 0,
    keys: Annotated[int, Field(ge=1, le=len(NAMES))] = 1,
    values: PositiveInt = 1,
    queries: PositiveInt = 1,
    digits: Annotated[int, Field(ge=2, le=18)] = 7,
    source: Source | None = None,
) -> Iterator[Task]:
    """Yield tasks that hide sentences such as "The code of the red fox is 4810263.", and ask for the codes.

    Args:
        key: The config key of this generator, for messages. The other arguments are the keys under it.
        tokens: The length that no prompt exceeds, without the chat template.
        tokenizer: The model whose tokenizer counts that length.
        count: The number of tasks.
        seed: Fixes the tasks.
        keys: The names that have codes in a prompt.
        values: The codes of each name.
        queries: The names whose codes are asked for.
        digits: The digits in a code.
        source: Multi-hop questions whose passages make the text. Without it, the text is generated.
    """
    possible_codes = range(10 ** (digits - 1), 10**digits)
    count_tokens = token_counter(key, tokenizer)
    if queries > keys:
        raise RunError(f"{key}.queries={queries} asks for more names than are hidden. Raise {key}.keys.")
    if keys * values > len(possible_codes):
        raise RunError(f"{key}: {keys * values} different numbers need more digits. Raise {key}.digits.")

    passages = passages_of(read_questions(f"{key}.source", source)) if source else _filler_passages(tokens)
    haystack = Haystack(key, passages, count_tokens)

    for number in range(count):
        rng = random.Random(derive_seed("needles", seed, number, keys, values, queries))
        names = rng.sample(NAMES, keys)
        codes = rng.sample(possible_codes, keys * values)  # Each name has the next `values` of them.
        hidden = [f"The code of the {names[index // values]} is {code}." for index, code in enumerate(codes)]

        question = _question(names[:queries], values)
        answers = [str(code) for code in codes[: queries * values]]

        hidden_tokens = sum(count_tokens(f" {sentence}") for sentence in hidden)
        chosen = haystack.fill(rng, tokens - count_tokens(question) - hidden_tokens)
        if not chosen:
            raise RunError(f"{key}: {tokens} tokens leave no room for a passage. Raise {key}.tokens.")
        yield Task(context_of(rng, chosen, hidden) + question, answers)


def _question(names: list[str], codes_per_name: int) -> str:
    """Ask for all the codes of these names."""
    listed = " and the ".join(names)
    if len(names) * codes_per_name == 1:
        return f"What is the code of the {listed}?"
    return f"What are all the codes of the {listed}?"


def _filler_passages(tokens: int) -> Iterator[str]:
    """Yield passages that say nothing, more than enough of them to fill `tokens` without repeating one."""
    rng = random.Random(0)
    for _ in range(1000 + tokens // 10):
        sentences = []
        for _ in range(rng.randint(2, 8)):
            phrases = [rng.choice(choices) for choices in (PEOPLE, DEEDS, PLACES, TIMES)]
            sentences.append(" ".join(phrases) + ".")
        yield " ".join(sentences)
