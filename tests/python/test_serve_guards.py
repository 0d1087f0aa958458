"""The server's tools, adapters, limits and endurance, on a small gpt-oss with its real template.

MXFOUR_SOAK_SECONDS lengthens the soak.
"""

import asyncio
import json
import os
import random
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import mxfour
import openai
import pytest
from checkpoints import with_random_adapter
from mxfour.cli import main
from mxfour.generation._engine import FixedEngine
from mxfour.serve._worker import Job, Worker
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serving import Server, wait_until

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
ENDLESS = {"prompt": [1, 2], "max_tokens": 4000, "ignore_eos": True}
END = 1009  # <|end|>
FUNCTION = {
    "name": "switch",
    "description": "Turns a lamp.",
    "parameters": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def folder(data):
    return data / "tiny-gpt-oss/hf"


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("a", "b")):
        with_random_adapter(mxfour.load(folder, "cpu"), seed=seed).save_pretrained(root / name)
    shutil.copytree(root / "a", root / "worded")
    (root / "worded/chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    (root / "empty").mkdir()
    (root / "link").symlink_to(shutil.copytree(root / "a", tmp_path_factory.mktemp("far") / "a"))
    return root


@pytest.fixture(scope="module")
def server(folder, adapters):
    flags = "--adapter", f"a={adapters / 'a'}", "--adapter", f"worded={adapters / 'worded'}"
    flags += "--adapter-folder", adapters, "--max-requests", 128, "--device", "cpu"
    with Server(folder, *flags, key="secret") as running:
        yield running


def reasoning_first(server):
    """A bias that makes the random model think a little, and then go on."""
    tokens = server.ask(TEXT, {"prompt": "analysis", "return_token_ids": True})[1]
    return {str(tokens["choices"][0]["prompt_token_ids"][0]): 4, "1007": 4, str(END): 5}


def test_a_forced_call_after_free_reasoning_and_its_result(server):
    client, messages = server.client, list(HELLO["messages"])
    options = {"model": server.model, "tools": TOOLS, "reasoning_effort": "low", "seed": 1}
    options |= {"tool_choice": "required", "logit_bias": reasoning_first(server), "n": 6}
    whole = client.chat.completions.create(messages=messages, **options)
    with client.chat.completions.stream(messages=messages, **options) as stream:
        streamed = stream.get_final_completion()
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        (call,), (same,) = ours.message.tool_calls, theirs.message.tool_calls
        assert (ours.finish_reason, ours.message.content) == ("tool_calls", None)
        assert (call.function.name, set(json.loads(call.function.arguments))) == ("switch", {"on"})
        assert (call.id, call.function.arguments) == (same.id, same.function.arguments)
        assert getattr(ours.message, "reasoning", "") == getattr(theirs.message, "reasoning", "")
    assert whole.usage.completion_tokens_details.reasoning_tokens > 0

    said = next(each.message for each in whole.choices if hasattr(each.message, "reasoning"))
    messages += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "lit"}]
    options |= {"n": 1, "max_tokens": 1, "extra_body": {"return_token_ids": True}}
    ids = client.chat.completions.create(messages=messages, **options).choices[0].prompt_token_ids
    shown = server.ask(TEXT, {"prompt": ids, "echo": True, "max_tokens": 0})[1]["choices"][0][
        "text"
    ]
    assert "Reasoning: low" in shown
    assert f"analysis<|message|>{said.reasoning}<|end|>" in shown
    assert shown.endswith(
        'switch to=assistant<|channel|>commentary<|message|>"lit"<|end|><|start|>assistant'
    )


def test_responses_as_codex_sends_them(server):
    body = {
        "instructions": "Help.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        ],
        "tools": [{"type": "function", "strict": False, **FUNCTION}, {"type": "web_search"}],
        "tool_choice": {"type": "function", "name": "switch"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
        "logit_bias": reasoning_first(server),
    }
    for seed in range(20):
        whole = server.ask(RESPONSES, body | {"seed": seed})[1]
        if len(whole["output"]) > 1:
            break
    thought, call = Response.model_validate(whole).output
    assert (thought.type, call.name, call.status) == ("reasoning", "switch", "completed")
    assert [tool["name"] for tool in whole["tools"]] == ["switch"]

    text = server.ask(RESPONSES, body | {"seed": seed, "stream": True})[1]
    lines = (line[6:] for line in text.split("\n") if line.startswith("data: "))
    events = [*map(TypeAdapter(ResponseStreamEvent).validate_json, lines)]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert (done[0].content, done[1].arguments) == (thought.content, call.arguments)
    assert events[-1].response.output == done

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "lit"}
    later = body | {"input": body["input"] + whole["output"] + [result], "max_output_tokens": 1}
    said = {"role": "assistant", "reasoning": thought.content[0].text}
    said["tool_calls"] = [{"id": "1", "function": {"name": "switch", "arguments": call.arguments}}]
    messages = [{"role": "system", "content": "Help."}, *HELLO["messages"], said]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "lit"})
    same = HELLO | {"messages": messages, "tools": TOOLS, "reasoning_effort": "high"}
    counted = server.ask(CHAT, same)[1]["usage"]["prompt_tokens"]
    assert server.ask(RESPONSES, later)[1]["usage"]["input_tokens"] == counted


def test_adapters_by_name(server, folder, adapters):
    def log_probs(name):
        body = {
            "model": name,
            "prompt": [5, 6, 7],
            "temperature": 0,
            "logprobs": 0,
            "max_tokens": 4,
        }
        status, found = server.ask(TEXT, body)
        return found["choices"][0]["logprobs"]["token_logprobs"] if status == 200 else status

    engine, request = mxfour.Engine(mxfour.load(folder, "cpu"), 64), mxfour.Request([5, 6, 7], 4, 0)
    for name in "ab":
        engine.load_adapter(name, adapters / name)
    plain, a, b = engine.generate(replace(request, adapter=name) for name in (None, "a", "b"))
    assert [*map(log_probs, (server.model, "a", "b"))] == [plain.log_probs, a.log_probs, 404]
    assert server.ask("/v1/load_lora_adapter", {"lora_name": "b", "lora_path": "b"})[0] == 200
    assert log_probs("b") == b.log_probs != a.log_probs
    for path in ("..", "link", str(folder), "empty", "none", "a\0"):
        assert server.ask("/v1/load_lora_adapter", {"lora_name": "b", "lora_path": path})[0] == 400
    assert log_probs("b") == b.log_probs
    for name, status in (("b", 200), ("b", 404), (server.model, 400)):
        assert server.ask("/v1/unload_lora_adapter", {"lora_name": name})[0] == status
    assert log_probs("b") == 404
    assert server.ask(CHAT, HELLO | {"model": "worded"})[1]["usage"]["prompt_tokens"] < 10


def nest(depth):
    return {"a": nest(depth - 1)} if depth else {}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


REFUSED = [
    (CHAT, b"{", 400, "JSON"),
    (CHAT, b"[]", 400, "object"),
    (CHAT, b'{"n": 1, "n": 2}', 400, "twice"),
    (CHAT, b"\xff\xfe{}", 400, "JSON"),
    (CHAT, b"[" * 100_000, 400, "nested"),
    (CHAT, HELLO | {"metadata": nest(40)}, 400, "nested"),
    (CHAT, {}, 400, "messages"),
    (CHAT, HELLO | {"model": "other"}, 404, "no model 'other'"),
    (CHAT, HELLO | {"audio": {}}, 400, "audio is not supported"),
    (CHAT, HELLO | {"verbosity": "low"}, 400, "verbosity"),
    (CHAT, HELLO | {"n": 129}, 400, "n: "),
    (CHAT, HELLO | {"temperature": float("nan")}, 400, "temperature"),
    (CHAT, HELLO | {"stream": "yes"}, 400, "stream"),
    (CHAT, HELLO | {"stop": [""]}, 400, "stop"),
    (CHAT, HELLO | {"logit_bias": {"99999": 1}}, 400, "logit_bias"),
    (CHAT, HELLO | {"stop_token_ids": [99999]}, 400, "stop_tokens"),
    (CHAT, HELLO | {"max_tokens": 5000}, 400, "the most in all is 4096"),
    (CHAT, HELLO | {"reasoning_effort": "max"}, 400, "low, medium or high"),
    (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "a"}}, 400, "no option"),
    (CHAT, HELLO | {"tool_choice": "required"}, 400, "a function to call"),
    (CHAT, HELLO | {"tools": [{"name": "a b"}]}, 400, "letters"),
    (CHAT, HELLO | {"tools": [{"type": "custom", "name": "a"}]}, 400, "only functions"),
    (CHAT, HELLO | schema({"type": "unknown"}), 400, "schema"),
    (CHAT, HELLO | schema({"$ref": "#/nowhere"}), 400, "schema"),
    (CHAT, HELLO | schema({"enum": list(range(60_000))}), 400, "limit"),
    (CHAT, HELLO | schema({}) | {"ignore_eos": True}, 400, "ignore_eos"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "UTF-16"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text"),
    (CHAT, {"messages": [{"role": "user", "content": "a " * 10**5}]}, 400, "the most in all"),
    (TEXT, {"prompt": ""}, 400, "empty"),
    (TEXT, {"prompt": [1, -1]}, 400, "ids from 0"),
    (TEXT, {"prompt": [1, 2**70]}, 400, "ids from 0"),
    (TEXT, {"prompt": [[1]] * 65, "n": 2}, 400, "128"),
    (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of"),
    (RESPONSES, {"input": "a", "previous_response_id": "b"}, 400, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, 400, "item_reference"),
    ("/v1/embeddings", {}, 404, "Not Found"),
]


@pytest.mark.parametrize(("path", "body", "status", "words"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_request_is_refused_by_name(server, path, body, status, words):
    found, content = server.ask(path, body)
    assert (found, content["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert words in content["error"]["message"]


def test_any_value_in_any_place_is_answered_or_refused(server):
    values = [None, True, 0, -1, 2**64, 1e-42, 1e308, "", "a", [], {}, [[]], [{}], [1], {"a": 1}]
    call = {"id": "1", "type": "function", "function": {"name": "switch", "arguments": "{}"}}
    turns = [{"role": "assistant", "content": "a", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "1", "content": "b"})
    items = [{"type": "function_call", "call_id": "1", **call["function"]}]
    items.append({"type": "function_call_output", "call_id": "1", "output": "b"})
    common = {"temperature": 1, "top_p": 1, "top_k": 1, "seed": 1, "repetition_penalty": 1}
    asked = {"messages": HELLO["messages"] + turns, "tools": TOOLS, "tool_choice": "required"}
    bodies = {
        CHAT: HELLO | common | asked,
        TEXT: common | {"prompt": [[1]], "logprobs": 1, "echo": True, "stop": ["a"], "n": 1},
        RESPONSES: {
            "input": HELLO["messages"] + items,
            "tools": [FUNCTION],
            "max_output_tokens": 2,
        },
    }

    def changed(value, new):
        if isinstance(value, dict):
            yield from (value | {n: c} for n in value for c in (new, *changed(value[n], new)))
        elif isinstance(value, list):
            for i, item in enumerate(value):
                yield from ([*value[:i], c, *value[i + 1 :]] for c in (new, *changed(item, new)))

    for path, body in bodies.items():
        assert server.ask(path, body)[0] == 200
        for other in (each for value in values for each in changed(body, value)):
            if other.get("max_tokens", 1) and other.get("max_output_tokens", 1):  # or it runs long
                assert server.ask(path, other)[0] in (200, 400), other


def test_the_key_the_type_and_the_size_come_before_the_body(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()
    assert server.ask(CHAT, HELLO, {"Authorization": ""})[0] == 401
    assert server.ask("/health", None, {"Authorization": ""})[0] == 200
    assert server.ask(CHAT, HELLO, {"Content-Type": "text/plain"})[0] == 415
    assert server.ask(CHAT, b"", {"Content-Length": str(2**30)})[0] == 413
    assert server.ask(CHAT, iter([b" " * 2**20] * 8 + [b" "]))[0] == 413  # of no stated length
    assert server.ask(CHAT, b"\xef\xbb\xbf" + json.dumps(HELLO).encode())[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_hanging_up_empties_it(server, stream):
    before = server.metrics().get("mxfour_requests_total 499", 0)
    connection = server.send(TEXT, ENDLESS | {"n": 128, "stream": stream})
    wait_until(lambda: not server.is_idle())
    with pytest.raises(openai.RateLimitError):
        server.client.chat.completions.create(model=server.model, **HELLO)
    connection.close()
    wait_until(server.is_idle)
    assert server.metrics()["mxfour_requests_total 499"] == before + 1
    assert server.ask(CHAT, HELLO | {"n": 128})[0] == 200


def test_a_crowd_of_streams_gets_its_tokens_on_the_way(server):
    options = {"model": server.model, "prompt": [1, 2], "max_tokens": 300, "stream": True}
    options["extra_body"] = {"ignore_eos": True, "return_token_ids": True}

    def lengths(_):
        return [len(c.choices[0].token_ids) for c in server.client.completions.create(**options)]

    with ThreadPoolExecutor(16) as pool:
        for chunks in pool.map(lengths, range(16)):
            assert sum(chunks) == 300
            assert len(chunks) > 2  # the first and the last are sent in any case


def test_a_soak_leaks_nothing_and_changes_no_reply(server):
    steady = HELLO | {"seed": 1, "temperature": 1, "max_tokens": 30, "logprobs": True}
    expected = server.ask(CHAT, steady)[1]["choices"]
    light = [case for case in REFUSED if len(str(case[1])) < 1000]

    def client(seed, seconds):
        draw, end = random.Random(seed), time.monotonic() + seconds
        while time.monotonic() < end:
            match draw.randrange(6):
                case 0:
                    assert server.ask(CHAT, steady)[1]["choices"] == expected
                case 1:
                    connection = server.send(
                        TEXT, ENDLESS | {"stream": draw.random() < 0.5, "n": 3}
                    )
                    time.sleep(draw.random() / 10)
                    connection.close()
                case 2:
                    path, body, status, _ = draw.choice(light)
                    assert server.ask(path, body)[0] == status
                case 3:
                    body = {"lora_name": "c", "lora_path": draw.choice("ab")}
                    assert server.ask("/v1/load_lora_adapter", body)[0] == 200
                    if draw.random() < 0.5:
                        assert server.ask("/v1/unload_lora_adapter", {"lora_name": "c"})[0] < 500
                case 4:
                    body = {"prompt": draw.choices(range(999), k=draw.randint(1, 600)), "stop": "e"}
                    assert server.ask(TEXT, body | {"model": draw.choice("ac")})[0] < 500
                case 5:
                    body = HELLO | schema({"type": "integer"}) | {"stream": True, "max_tokens": 20}
                    assert server.ask(CHAT, body)[1].endswith("data: [DONE]\n\n")

    sizes, seconds = [], float(os.environ.get("MXFOUR_SOAK_SECONDS", "30")) / 2
    for half in range(2):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(client, range(6 * half, 6 * half + 6), [seconds] * 6))
        wait_until(server.is_idle)
        sizes.append(server.metrics()["process_resident_memory_bytes"] / 2**20)
    counts = {name: n for name, n in server.metrics().items() if "requests_total" in name}
    print(f"{sizes} MiB after each half; {counts}")
    assert "mxfour_requests_total 500" not in counts
    assert sizes[1] - sizes[0] < 48


def test_sigterm_lets_a_reply_end(small_gpt_oss):
    with Server(small_gpt_oss, "--device", "cpu") as server:
        assert server.ask("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."})[0] == 403
        for host, status in (("localhost:1", 200), ("[::1]", 200), ("page.invalid", 403)):
            assert server.ask("/v1/models", None, {"Host": host})[0] == status
        connection = server.send(TEXT, ENDLESS)
        wait_until(lambda: not server.is_idle())
        server.process.send_signal(signal.SIGTERM)
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 4000
        connection.close()
        assert server.process.wait(60) == 0


def test_a_step_that_fails_ends_its_requests_and_no_others(small_gpt_oss):
    model = mxfour.load(small_gpt_oss, "cpu")
    engine, request = FixedEngine(model, 256), mxfour.Request([1, 2], 3, seed=0)
    worker = Worker(engine)

    async def run():
        await worker.submit(job := Job(), [request] * 2)
        while not all(handle.done for handle in job.handles):
            await asyncio.wait_for(job.has_news.wait(), 60)
            job.has_news.clear()
        return job.handles, await worker.call(lambda: worker.is_well)

    async def twice():
        with worker:
            with mock.patch.object(engine._core, "step", side_effect=MemoryError):
                first = await run()
            return first, await run()

    (failed, was_well), (served, is_well) = asyncio.run(twice())
    assert [type(handle.error) for handle in failed] == [MemoryError] * 2
    assert (was_well, is_well, worker.load.held_pages) == (False, True, 0)
    assert served[0].completion == mxfour.Engine(model, 64).generate([request])[0]


def test_bad_flags_are_named_before_anything_loads(small_gpt_oss, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in (
            ([], "already in use"),
            (["--adapter", "a"], "NAME=DIR"),
            (["--adapter", "a=.", "a=.."], "two models"),
            (["--adapter-folder", "nowhere"], "not a folder"),
            (["--api-key="], "empty"),
        ):
            port = str(taken.getsockname()[1])
            assert main(["serve", str(small_gpt_oss), "--port", port, *flags]) == 1
            assert words in capsys.readouterr().err
