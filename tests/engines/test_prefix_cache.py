"""What the embedded engine keeps from one turn to the next."""

import asyncio
import random
from dataclasses import replace
from weakref import WeakSet

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import long_episodes
from rlvr.engines import decoders, embedded, shared_decoder
from rlvr.engines.base import Request, Route
from rlvr.engines.decoder_probes import choose_prefix_cache
from rlvr.engines.prefix_cache import STATE_TOKENS, PrefixTree, Round
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.training.update import Updater
from tests.engines.test_embedded import count_reads, with_engine
from tests.tiny import FALL_BACK, FAMILIES, VOCABULARY, make_model, own_logprobs

# The tokens of a first prompt, of each reply, and of each tool's result.
PROMPT = 30
REPLY = 3
RESULT = 12
NOT_CONTINUED = {"rwkv", "mamba"}  # In transformers, Mamba drops its state when it is given several tokens.


def tokens(seed, length):
    return random.Random(seed).choices(range(4, VOCABULARY), k=length)


def go_on(prompt, reply, episode, turn):
    return prompt + reply + tokens(f"{episode} {turn}", RESULT)


def wander(prompt, reply, episode, turn):
    """Go through all the ways in which a prompt can follow from the last."""
    ways = [
        go_on(prompt, reply, episode, turn),
        prompt + reply,  # The next stretch of a reply, with stop strings.
        go_on(prompt, reply[:1], episode, turn),  # A reply that was cut at a stop string.
        go_on(prompt[:-2], [], episode, turn),  # A template that drops the reasoning and its opening.
        prompt,  # The same request again.
        prompt[:9] + tokens(turn, 140),  # A branch, with more new tokens than one block of queries.
        prompt[:-5],
    ]
    return ways[(episode + turn) % len(ways)]


async def roll_out(engine, turns, episodes=4, follow=go_on, tool=None, size=2):
    """Roll out groups of `size` episodes as the gateway does. Return each call's prompt and completion."""
    routes = [Route() for _ in range(episodes)]

    async def one(episode, arrived):
        prompt = tokens("system", 10) + tokens(episode // size, PROMPT - 10)
        calls = []
        for turn in range(turns):
            if tool:
                await tool(episode, turn)
            arrived()
            seed = 100 * episode + turn
            request = Request(prompt, REPLY, 1.0, seed, frozenset(), routes[episode // size])
            completion = await engine.generate(request)
            arrived = engine.expect(first=False)
            calls.append((prompt, completion))
            prompt = follow(prompt, completion.ids, episode, turn)
        arrived()
        return calls

    by_episode = await asyncio.gather(*[one(episode, engine.expect()) for episode in range(episodes)])
    return [call for calls in by_episode for call in calls]


def with_loaded(folder, work, **config):
    """Return the result of `work` on a new engine that has loaded a folder."""

    async def loaded(engine):
        await engine.load(folder, 0)
        return await work(engine)

    return with_engine(folder, loaded, **config)


def run(folder, work, **config):
    """Return what `work` does, the tokens that the model read, and the most that the cache held."""

    async def counted(engine):
        reads = count_reads(engine)
        sizes = [0]
        if engine._prefix_cache:
            engine._model.register_forward_hook(lambda *_: sizes.append(engine._prefix_cache.size))
        result = await work(engine)
        return result, sum(reads), max(sizes)

    return with_loaded(folder, counted, **config)


@torch.no_grad()
def assert_own(models, calls, tolerance=1e-4):
    for prompt, completion in calls:
        own = {v: own_logprobs(models[v], prompt, completion.ids) for v in set(completion.versions)}
        expected = [own[version][i].item() for i, version in enumerate(completion.versions)]
        assert completion.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_the_models_own_however_a_conversation_goes(tiny, family):
    calls, _, kept = run(tiny(family), lambda engine: roll_out(engine, 4, follow=wander))
    assert_own([AutoModelForCausalLM.from_pretrained(tiny(family))], calls)
    assert (kept == 0) == (family in NOT_CONTINUED)


@pytest.mark.parametrize("cache_tokens", [1, 90, 250, 32768])
def test_logprobs_are_the_models_own_with_any_bound(tiny, cache_tokens, monkeypatch):
    monkeypatch.setattr(shared_decoder, "PREFILL_TOKENS", 20)
    folder = tiny("gemma3_text")
    calls, _, kept = run(folder, lambda e: roll_out(e, 4, 10, wander, size=9), cache_tokens=cache_tokens)
    assert_own([AutoModelForCausalLM.from_pretrained(folder)], calls)
    assert kept <= cache_tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_bf16(tiny, family, device):
    calls, *_ = run(
        tiny(family), lambda e: roll_out(e, 4, follow=wander), hardware=Hardware.choose(device, "bf16")
    )
    assert_own([make_model(family)], calls, tolerance=0.1)


def test_each_token_is_read_once(tiny):
    calls, read, kept = run(tiny(), lambda engine: roll_out(engine, 10))
    prefixes = set()
    for prompt, completion in calls:
        sequence = prompt + completion.ids
        prefixes.update(tuple(sequence[:end]) for end in range(1, len(prompt) + REPLY))
    assert kept <= len(prefixes) <= read <= len(prefixes) + 4  # Two replies may start with the same token.


@pytest.mark.parametrize("family", sorted(FALL_BACK - NOT_CONTINUED))
def test_one_prompt_at_a_time_a_turn_reads_its_new_tokens_and_the_last_reply(tiny, family):
    _, read, _ = run(tiny(family), lambda engine: roll_out(engine, 6, episodes=2))
    later_turn = decoders.SNAPSHOT_MARGIN + REPLY + RESULT
    # The first turn leaves no snapshot, so each episode's second turn reads the first prompt again.
    assert read <= PROMPT + 2 * (PROMPT + 5 * later_turn + 6 * (REPLY - 1))


def test_a_model_that_forgets_its_recurrent_state_is_not_continued(monkeypatch):
    model = make_model("qwen3_5_text").bfloat16()
    assert choose_prefix_cache(model, decoders.CachedDecoder)
    monkeypatch.setattr("transformers.cache_utils.Cache.get_recurrent_state", lambda *_, **__: None)
    assert choose_prefix_cache(model, decoders.CachedDecoder) is None


@pytest.mark.parametrize("slow_tools", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_beyond_the_bound_what_fits_is_still_used(tiny, monkeypatch, family, slow_tools):
    """With slow tools each call is a round of its own, and the episodes come strictly in turn."""
    monkeypatch.setattr(embedded, "FIRST_TURN_WAIT", 0 if slow_tools else 30)
    monkeypatch.setattr(embedded, "LATER_TURN_WAIT", 0 if slow_tools else 30)
    turns = 8
    episodes = 4

    async def work(engine):
        async def wait_for_turn(episode, turn):
            while engine._round_number < turn * episodes + episode:  # noqa: ASYNC110 - there is no event for it
                await asyncio.sleep(0.001)

        return await roll_out(engine, turns, episodes, tool=wait_for_turn if slow_tools else None, size=1)

    needed = episodes * (PROMPT + (turns - 1) * (REPLY + RESULT))
    reads = []
    for bound in (1, needed // 2, 2 * needed):
        _, read, kept = run(tiny(family), work, cache_tokens=bound)
        assert kept <= bound
        reads.append(read)
    without, half, whole = reads
    assert whole < half < whole + 0.4 * (without - whole)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_cache_that_is_too_small_says_so_once(tiny, family, caplog, warnings_log):
    run(tiny(family), lambda engine: roll_out(engine, 4))
    assert "cache_tokens" not in warnings_log()
    run(tiny(family), lambda engine: roll_out(engine, 4), cache_tokens=100)
    said = {id(record) for record in caplog.records if "cache_tokens=100" in record.getMessage()}
    assert len(said) == 1


def test_recurrent_states_count_toward_the_bound(tiny):
    *_, kept = run(tiny("qwen3_5_text"), lambda engine: roll_out(engine, 3), cache_tokens=3 * STATE_TOKENS)
    assert 2 * STATE_TOKENS < kept < 3 * STATE_TOKENS


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_episodes_that_have_ended_make_room(tiny, family):
    async def work(engine):
        route = Route()  # Only the very first request looks like a first turn.
        reads = count_reads(engine)
        for episode in range(4):
            prompt = tokens(episode, PROMPT)
            reads.clear()
            for turn in range(4):
                completion = await engine.generate(Request(prompt, REPLY, 1.0, 0, frozenset(), route))
                prompt = go_on(prompt, completion.ids, episode, turn)
        return sum(reads)

    assert run(tiny(family), work, cache_tokens=100)[0] == run(tiny(family), work)[0]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_first_turns_have_the_bits_and_the_memory_of_an_engine_without_the_cache(tiny, family):
    async def after_others(engine):
        await roll_out(engine, 3)
        return await roll_out(engine, 1)

    async def without(engine):
        engine._prefix_cache = None
        return await roll_out(engine, 1)

    assert with_loaded(tiny(family), after_others) == with_loaded(tiny(family), without)
    *_, kept = run(tiny(family), lambda engine: roll_out(engine, 1, episodes=8), cache_tokens=2 * PROMPT)
    assert kept == 0


@pytest.mark.parametrize(("family", "cache_tokens"), [("llama", 150), ("llama", 32768), ("gemma2", 150)])
def test_neither_the_order_of_arrival_nor_an_earlier_rollout_changes_a_bit(tiny, family, cache_tokens):
    async def work(engine):
        return await roll_out(engine, 5, 6, wander, tool=lambda *_: asyncio.sleep(random.random() * 0.01))

    async def after_others(engine):
        await roll_out(engine, 2, 3)
        return await work(engine)

    first = with_loaded(tiny(family), work, cache_tokens=cache_tokens)
    second = with_loaded(tiny(family), after_others, cache_tokens=cache_tokens)
    assert first == second


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("way", ["load", "copy"])
def test_nothing_of_the_old_weights_is_used_after_an_interruption(tiny, tmp_path, family, way):
    models = [AutoModelForCausalLM.from_pretrained(tiny(family)), make_model(family, seed=1)]
    models[1].save_pretrained(tmp_path)

    async def work(engine):
        loop = asyncio.get_running_loop()
        weights = dict(models[1].named_parameters())

        def interrupt(*_):
            if engine._round_number == 3 and not engine._interrupted and engine._version == 0:
                engine._interrupted = True  # As the call below does, but at a fixed token.
                change = engine.load(tmp_path, 1) if way == "load" else engine.copy(weights, 1)
                asyncio.run_coroutine_threadsafe(change, loop)

        engine._model.register_forward_hook(interrupt)
        return await roll_out(engine, 5)

    calls = with_loaded(tiny(family), work)
    assert [0, 1, 1] in [completion.versions for _, completion in calls]
    assert_own(models, calls)


def test_the_cache_is_freed_for_an_update_unless_episodes_go_on(tiny):
    async def work(engine):
        sizes = []

        async def update(episode, turn):
            if (episode, turn) == (0, 2):
                await engine.sleep()
                sizes.append(engine._prefix_cache.size)

        await roll_out(engine, 3, tool=update)
        await engine.sleep()
        return sizes[0], engine._prefix_cache.size

    during, after = with_loaded(tiny(), work)
    assert during > 0
    assert after == 0


def test_no_batch_outlives_the_next_one_or_the_rollout(tiny, monkeypatch):
    alive = WeakSet()
    start = shared_decoder.SharedDecoder.start

    def checked_start(decoder):
        assert not alive
        alive.add(decoder)
        return start(decoder)

    async def work(engine):
        monkeypatch.setattr(shared_decoder.SharedDecoder, "start", checked_start)
        for turns in (1, 3, 1):
            await roll_out(engine, turns, episodes=8)
        assert alive  # A second turn could still come.
        await engine.sleep()
        assert not alive

    with_loaded(tiny(), work, cache_tokens=100)


def test_in_a_run_the_cache_is_used_and_is_empty_in_each_update(tiny, tmp_path, monkeypatch):
    engines = set()
    kept_in_updates = []
    resume = embedded.EmbeddedEngine._resume
    update = Updater.update

    def noted_resume(engine, version):
        engines.add(engine)
        resume(engine, version)

    def noted_update(*arguments, **options):
        kept_in_updates.extend(engine._prefix_cache.size for engine in engines)
        return update(*arguments, **options)

    monkeypatch.setattr(embedded.EmbeddedEngine, "_resume", noted_resume)
    monkeypatch.setattr(Updater, "update", noted_update)
    figures = long_episodes.measure(tiny(), tmp_path, 5, [])
    assert kept_in_updates == [0] * long_episodes.STEPS
    assert figures["tokens_read"] <= long_episodes.EPISODES * figures["episode_tokens"]
    assert figures["logprob_gap"] < 1e-4


def test_out_of_memory_the_cache_shrinks_before_the_run_stops(tiny):
    async def work(engine, room):
        def allocate(*_):
            if engine._prefix_cache.size > room:
                raise torch.OutOfMemoryError

        engine._model.register_forward_hook(allocate)
        return await roll_out(engine, 5)

    calls = with_loaded(tiny(), lambda engine: work(engine, 100))
    assert_own([make_model()], calls)
    assert all(len(completion.ids) == REPLY for _, completion in calls)
    with pytest.raises(RunError, match="cache_tokens"):
        with_loaded(tiny(), lambda engine: work(engine, -1))


def test_the_tree_gives_back_what_was_put_in_and_holds_no_more_than_it_counts():
    def states(sequence):
        """Like keys, they depend on all the tokens so far."""
        return torch.tensor([hash(tuple(sequence[: end + 1])) for end in range(len(sequence))])[None, :, None]

    rng = random.Random(0)
    tree = PrefixTree()
    round = Round(0, limit=40, oldest_needed=0)
    found = 0
    for number in range(1, 200):
        sequences = [np.array(rng.choices(range(2), k=rng.randint(1, 12))) for _ in range(3)]
        tree.start_round(replace(round, number=number, oldest_needed=number - number % 3), sequences)
        for sequence in sequences:
            whole = states(sequence.tolist())
            pieces = [piece[0] for piece in tree.find(sequence)]
            known = torch.cat(pieces, 1) if pieces else whole[:, :0]
            assert known.equal(whole[:, : known.shape[1]])
            found += known.shape[1]
            tree.add(sequence, lambda start, stop, whole=whole: [whole[:, start:stop].clone()])
            held = sum(node.states[0].untyped_storage().nbytes() // 8 for node in tree._nodes())
            assert held == tree.size <= 40
    assert found > 1000
