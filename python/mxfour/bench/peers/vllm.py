"""vLLM's engine, with its default compilation and graphs, in a process of its own."""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

_ROUNDS = 4

_engine: Any = None


class Process:
    """It starts in the background. `settings` are those of `vllm.LLM`."""

    def __init__(self, folder: Path, quantization: str | None, **settings: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._pool.submit(_start, str(folder), quantization, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.submit(_stop)
        self._pool.shutdown()

    def log_probs(self, tokens: list[int], adapter: Path | None = None) -> list[float]:
        """Of each token but the first."""
        self._started.result()
        return self._pool.submit(_log_probs, tokens, adapter).result()

    def rate(self, count: int, prompt: int, reply: int) -> float:
        """As `Cases.rate`, but of the best round: vLLM's own experts compile Triton kernels
        whenever a step has a new size, which can double any round's time."""
        self._started.result()
        rounds = (self._pool.submit(_seconds, count, prompt, reply) for _ in range(_ROUNDS))
        return count * reply / min(each.result() for each in rounds)


def _start(folder: str, quantization: str | None, settings: dict[str, Any]) -> None:
    from vllm import LLM

    global _engine
    sharing_a_card = {"kv_cache_memory_bytes": 12 << 30, "gpu_memory_utilization": 0.2}
    _engine = LLM(
        folder,
        quantization=quantization,
        skip_tokenizer_init=True,
        **{"max_model_len": 4096, **sharing_a_card, **settings},
    )


def _stop() -> None:
    if _engine is not None:
        _engine.llm_engine.engine_core.shutdown()


def _generate(prompts: list[list[int]], adapter: Any = None, **sampling: Any) -> Any:
    from vllm import SamplingParams

    return _engine.generate(
        [{"prompt_token_ids": each} for each in prompts],
        SamplingParams(ignore_eos=True, detokenize=False, **sampling),
        lora_request=adapter,
        use_tqdm=False,
    )


def _log_probs(tokens: list[int], adapter: Path | None) -> list[float]:
    from vllm.lora.request import LoRARequest

    request = adapter and LoRARequest(adapter.name, 1, str(adapter))
    (done,) = _generate([tokens], request, max_tokens=1, prompt_logprobs=0)
    return [
        own[token].logprob for token, own in zip(tokens[1:], done.prompt_logprobs[1:], strict=True)
    ]


def _seconds(count: int, prompt: int, reply: int) -> float:
    vocabulary = range(_engine.llm_engine.model_config.get_vocab_size())
    prompts = [random.choices(vocabulary, k=prompt) for _ in range(count)]
    start = time.perf_counter()
    done = _generate(prompts, max_tokens=reply)
    seconds = time.perf_counter() - start
    if any(len(each.outputs[0].token_ids) != reply for each in done):
        raise RuntimeError("the timed call stopped early")
    return seconds
