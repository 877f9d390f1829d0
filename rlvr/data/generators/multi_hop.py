"""The generators `multi_hop` and `keychain`, which turn short multi-hop questions into long prompts."""

import json
import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Annotated

from pydantic import Field, PositiveInt

from rlvr.data.config import Source
from rlvr.data.generators.haystack import Haystack, context_of
from rlvr.data.generators.questions import Question, passages_of, read_questions
from rlvr.data.generators.tokens import CountTokens, token_counter
from rlvr.errors import RunError
from rlvr.types import Task, derive_seed

log = logging.getLogger(__name__)

TOKENS_PER_CHAIN = 256
"""Unless `chains` is given, a prompt has one chain for every so many of its tokens."""
BITS_PER_HEX_DIGIT = 4
KEYCHAIN_INSTRUCTION = (
    "The passages hide records, each with a key and a value. A value is either the next key or a question. "
    "Start at the key {} and follow the records until you reach a question. Then answer it from the passages."
)


@dataclass(frozen=True)
class _PosedQuestion:
    """What a prompt has besides its passages."""

    hidden: list[str]
    """The sentences to hide in the passages."""
    ending: str
    """The text that follows the passages."""
    tokens: int
    """The length of both."""


def multi_hop(
    key: str,
    source: Source,
    tokens: PositiveInt,
    tokenizer: str,
    count: PositiveInt | None = None,
    seed: int = 0,
) -> Iterator[Task]:
    """Yield tasks in which a question follows its own passages, mixed with those of other questions.

    Args:
        key: The config key of this generator, for messages. The other arguments are the keys under it.
        source: Files or hub data sets of HotpotQA, 2Wiki or MuSiQue.
        tokens: The length that no prompt exceeds, without the chat template.
        tokenizer: The model whose tokenizer counts that length.
        count: The number of tasks. By default there is one for each question.
        seed: Fixes the tasks.
    """
    questions = read_questions(f"{key}.source", source)
    count_tokens = token_counter(key, tokenizer)

    def pose(_: random.Random, question: Question) -> _PosedQuestion:
        ending = f"Question: {question.text}"
        return _PosedQuestion([], ending, count_tokens(ending))

    haystack = Haystack(key, passages_of(questions), count_tokens)
    return _tasks(key, questions, haystack, pose, tokens, count, derive_seed("multi_hop", seed))


def keychain(
    key: str,
    source: Source,
    tokens: PositiveInt,
    tokenizer: str,
    count: PositiveInt | None = None,
    seed: int = 0,
    chains: PositiveInt | None = None,
    hops: PositiveInt = 4,
    key_digits: Annotated[int, Field(ge=8)] = 8,
) -> Iterator[Task]:
    """Yield KeyChain tasks (Wang et al., 2025): the question is at the end of one of many chains of keys.

    Args:
        key: The config key of this generator, for messages. The other arguments are the keys under it.
        source: Files or hub data sets of HotpotQA, 2Wiki or MuSiQue.
        tokens: The length that no prompt exceeds, without the chat template.
        tokenizer: The model whose tokenizer counts that length.
        count: The number of tasks. By default there is one for each question.
        seed: Fixes the tasks.
        chains: The chains in a prompt. All but one are decoys, which end in other questions.
        hops: The records in a chain.
        key_digits: The hex digits in a key.
    """
    questions = read_questions(f"{key}.source", source)
    count_tokens = token_counter(key, tokenizer)

    decoys = (chains or max(1, tokens // TOKENS_PER_CHAIN)) - 1
    if decoys and len({question.text for question in questions}) < 2:
        raise RunError(f"{key}.source has one question, and the other chains need others. Give it more rows.")

    writer = _ChainWriter(questions, count_tokens, decoys, hops, key_digits)
    haystack = Haystack(key, passages_of(questions), count_tokens)
    return _tasks(key, questions, haystack, writer.pose, tokens, count, derive_seed("keychain", seed))


class _ChainWriter:
    """Writes the chains of records for KeyChain prompts. It never uses a key twice, even across prompts."""

    def __init__(
        self, questions: list[Question], count_tokens: CountTokens, decoys: int, hops: int, key_digits: int
    ) -> None:
        self._count_tokens = count_tokens
        self._decoys = decoys
        self._hops = hops
        self._key_digits = key_digits
        self._used_keys: set[int] = set()

        distinct_texts = dict.fromkeys(question.text for question in questions)
        self._quoted_questions = [_quoted(text) for text in distinct_texts]

        # No key is tokenized: at worst, each of its digits is a token.
        self._opening_tokens = count_tokens(' {"') + key_digits + count_tokens('":')
        self._link_tokens = self._opening_tokens + count_tokens(' "') + key_digits + count_tokens('"}.')
        before_key, after_key = KEYCHAIN_INSTRUCTION.split("{}")
        self._instruction_tokens = count_tokens(before_key) + key_digits + count_tokens(after_key)

    def pose(self, rng: random.Random, question: Question) -> _PosedQuestion:
        """Write the decoy chains, the chain that ends in this question, and the instruction to follow it."""
        true_end = _quoted(question.text)

        # One more than needed is drawn, since the true question may be among them.
        drawn = rng.sample(self._quoted_questions, min(self._decoys + 1, len(self._quoted_questions)))
        others = [text for text in drawn if text != true_end]
        decoy_ends = list(islice(cycle(others), self._decoys))

        records = []
        first_keys = []
        tokens = self._instruction_tokens
        for end in [*decoy_ends, true_end]:
            keys = [self._new_key(rng) for _ in range(self._hops)]
            first_keys.append(keys[0])
            records += [f'{{"{key}": "{next_key}"}}.' for key, next_key in pairwise(keys)]
            records.append(f'{{"{keys[-1]}": {end}}}.')

            tokens += (self._hops - 1) * self._link_tokens
            tokens += self._opening_tokens + self._count_tokens(f" {end}}}.")

        true_start = first_keys[-1]
        return _PosedQuestion(records, KEYCHAIN_INSTRUCTION.format(true_start), tokens)

    def _new_key(self, rng: random.Random) -> str:
        """Draw a key that has not been used."""
        while True:
            number = rng.getrandbits(BITS_PER_HEX_DIGIT * self._key_digits)
            if number not in self._used_keys:
                self._used_keys.add(number)
                return f"{number:0{self._key_digits}x}"


def _quoted(text: str) -> str:
    """Write a question as a JSON string."""
    return json.dumps(text, ensure_ascii=False)


def _tasks(
    key: str,
    questions: list[Question],
    haystack: Haystack,
    pose: Callable[[random.Random, Question], _PosedQuestion],
    tokens: int,
    count: int | None,
    seed: int,
) -> Iterator[Task]:
    """Make a task of each question in turn. One whose supporting passages do not fit is left out."""
    count = count or len(questions)
    if count < len(questions):
        # Not the first few, because a file may be sorted by the kind of question.
        questions = random.Random(seed).sample(questions, count)

    left_out = 0
    for number, question in enumerate(islice(cycle(questions), count)):
        rng = random.Random(derive_seed(seed, number, question.text))
        posed = pose(rng, question)
        passages = haystack.fill(rng, tokens - posed.tokens, question.supporting, question.distracting)
        if not passages:
            left_out += 1
            continue
        prompt = context_of(rng, passages, posed.hidden) + posed.ending
        yield Task(prompt, question.reference, {"question": question.text})

    problem = (
        f"{key}: in {left_out} of {count} tasks, {tokens} tokens leave no room for the supporting passages."
    )
    if left_out == count:
        raise RunError(f"{problem} Raise {key}.tokens.")
    if left_out:
        log.warning(f"{problem} They are left out.")
