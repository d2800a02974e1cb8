import asyncio
import contextlib
import gc
import threading
import weakref

import pytest
from server.launch import wait_until

from pallasite import AsyncLLM, PallasiteError, RequestError, SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = SamplingParams(seed=5, max_tokens=20, n=2, logprobs=1)
ENDLESS = SamplingParams(n=1024, ignore_eos=True)
SIZES = {"max_num_batched_tokens": 64, "max_num_seqs": 64}


@pytest.fixture(scope="module")
def async_llm(tiny_folder):
    with contextlib.closing(AsyncLLM(tiny_folder, **SIZES)) as llm:
        yield llm


async def until_running(llm):
    while not llm.steps.load.stats.num_running:
        await asyncio.sleep(0.01)


def test_it_answers_as_llm_does_on_one_event_loop_after_another(async_llm, llm):
    async def together():
        return await asyncio.gather(async_llm.generate("Hi", SEEDED), async_llm.generate(HELLO, SEEDED))

    async def streamed():
        return [piece async for piece in async_llm.stream(HELLO, SEEDED)]

    expected = llm.generate("Hi", SEEDED) + llm.chat(HELLO, SEEDED)
    assert [result.outputs for result in asyncio.run(together())] == [result.outputs for result in expected]
    pieces = asyncio.run(streamed())
    for output in expected[1].outputs:
        assert "".join(piece.text for piece in pieces if piece.index == output.index) == output.text


def test_cancelling_a_call_or_leaving_a_stream_frees_its_pages(async_llm):
    async def until_idle():
        await asyncio.to_thread(wait_until, lambda: async_llm.steps.load.stats == (0, 0, 0), 20)

    async def main():
        call = asyncio.create_task(async_llm.generate("a", ENDLESS))
        await until_running(async_llm)
        call.cancel()
        await until_idle()
        async for _ in async_llm.stream("a", ENDLESS):
            break
        await until_idle()
        assert async_llm.steps.num_waiting == 0

    asyncio.run(main())


def test_a_bad_request_raises_and_an_idle_engine_takes_no_steps(async_llm, monkeypatch):
    asyncio.run(async_llm.generate("a", SEEDED))
    stepped = threading.Event()
    monkeypatch.setattr(async_llm.steps.engine, "step", lambda: stepped.set() or [])
    with pytest.raises(RequestError, match="shorten it"):
        asyncio.run(async_llm.generate("a" * 700))
    assert not stepped.wait(0.2)


def test_closing_fails_calls_in_progress_and_frees_the_engine(tiny_folder):
    async def main():
        async with AsyncLLM(tiny_folder, **SIZES) as llm:
            call = asyncio.create_task(llm.generate("a", ENDLESS))
            await until_running(llm)
            engine = weakref.ref(llm.steps.engine)
        for late in (call, llm.generate("a"), llm.warm_up()):
            with pytest.raises(PallasiteError, match="closed"):
                await late
        return llm, engine

    _kept, engine = asyncio.run(main())
    gc.collect()
    assert engine() is None


def test_dropping_it_ends_its_thread(tiny_folder):
    engine = weakref.ref(AsyncLLM(tiny_folder, **SIZES).steps.engine)
    gc.collect()
    assert engine() is None
