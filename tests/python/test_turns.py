"""Each turn is trained on the tokens that the model would have before it, and would write."""

import json
import lzma
import random
import shutil
from datetime import datetime
from itertools import groupby

import mxfour
import pyarrow
import pyarrow.parquet
import pytest
from checkpoints import edit_config
from mxfour.chat import _render, _tokens, _turns
from mxfour.chat._prompts import Prompter
from mxfour.data._records import read_prompts
from mxfour.models._source import Source
from mxfour.models._tokenizer import load_tokenizer
from mxfour.train._data import Data
from mxfour.train._examples import digest
from mxfour.train.settings import Settings
from support import missing
from tokenizers import Tokenizer, decoders, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = CHATML.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}",
)
OPENING = "assistant\n{% endif %}", "assistant\n<think>\n{% endif %}"
CALLING = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
)

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "day": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS},
    }
    for name in ("rain", "sun")
]
FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
AGAIN = "<|end|><|start|>assistant"


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments):
    return {
        "id": f"id-{name}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def result(name, content):
    return {"role": "tool", "tool_call_id": f"id-{name}", "content": content}


def called(name, arguments):
    return (
        f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}<|call|>"
    )


class Model:
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, load_tokenizer(folder)

    def examples(self, messages, tools=None, columns=(), **settings):
        path = self.folder.with_name("data.jsonl")
        path.write_text(json.dumps({"messages": messages, "tools": tools, **dict(columns)}))
        return mxfour.examples(self.folder, path, **settings)

    def split(self, examples):
        """Each turn's prompt and its own tokens."""
        for example in examples:
            at, ids = 0, example.tokens.tolist()
            for is_trained, run in groupby(example.trained):
                end = at + len(list(run))
                if is_trained:
                    yield ids[:at], ids[at:end]
                at = end

    def turns(self, *arguments, **options):
        """The prompts and the turns, as text."""
        pairs = self.split(self.examples(*arguments, **options))
        return [list(map(self.text, part)) for part in zip(*pairs, strict=True)]

    def text(self, ids):
        return self.tokenizer.backend_tokenizer.decode(ids, False)

    def stock(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)[
            "input_ids"
        ]

    def asked(self, messages, tools=None, columns=(), **options):
        path = self.folder.with_name("prompts.jsonl")
        path.write_text(json.dumps({"messages": messages, "tools": tools, **dict(columns)}))
        return Prompter(self.tokenizer, None, False, options).encode(read_prompts(path)[0].content)


@pytest.fixture
def oss(data, tmp_path):
    return Model(
        shutil.copytree(data / "tiny-gpt-oss/hf", tmp_path / "oss", copy_function=shutil.copyfile)
    )


@pytest.fixture
def having(scratch_gpt_oss):
    def make(template, added=("<|im_start|>",), tokenizer=None):
        tokenizer = tokenizer or load_tokenizer(scratch_gpt_oss)
        tokenizer.add_tokens(list(added))
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.chat_template = template.replace("\n", "{{ '\\n' }}")
        tokenizer.save_pretrained(scratch_gpt_oss)
        edit_config(scratch_gpt_oss, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
        return Model(scratch_gpt_oss)

    return make


def test_every_turn_has_its_reasoning_and_the_prompt_of_generation(oss):
    messages = [
        user("Wet?"),
        assistant("", thinking="Ask.", tool_calls=[call("rain", {"city": "Oslo"})]),
        result("rain", "yes"),
        assistant("Yes.", thinking="Tell."),
        user("Sure?"),
        assistant("Quite.", thinking="Stay."),
    ]
    examples = oss.examples(messages, TOOLS)
    prompts, turns = zip(*oss.split(examples), strict=True)
    assert len(examples) == 2
    assert list(prompts) == [oss.stock(messages[:n], tools=TOOLS) for n in (1, 3, 5)]
    assert list(map(oss.text, turns)) == [
        f"{ANALYSIS}Ask.{AGAIN}" + called("rain", {"city": "Oslo"}),
        f"{ANALYSIS}Tell.{AGAIN}{FINAL}Yes.<|return|>",
        f"{ANALYSIS}Stay.{AGAIN}{FINAL}Quite.<|return|>",
    ]


def test_other_ways_of_writing_the_same_conversation(oss):
    arguments = {"city": "Oslo", "day": None}
    first, last = user("Wet?"), assistant("Yes.", thinking="Tell.")
    asking, answer = assistant("", tool_calls=[call("rain", arguments)]), result("rain", "yes")
    plain = oss.examples([first, asking, answer, last], TOOLS)
    assert called("rain", arguments) in oss.text(plain[0].tokens.tolist())
    older = assistant(None, function_call={"name": "rain", "arguments": json.dumps(arguments)})
    shared = {"from": "function_call", "value": json.dumps(call("rain", arguments)["function"])}
    forms = [
        [first, assistant(None, tool_calls=[call("rain", json.dumps(arguments))]), answer, last],
        [first, older, {"role": "function", "name": "rain", "content": "yes"}, last],
        [first, shared, {"from": "observation", "value": "yes"}, last],
        [first, asking, result("rain", [{"type": "text", "text": "yes"}]), last],
        [first, asking, answer, assistant("Yes.", reasoning="Tell.", tool_calls=[], refusal=None)],
        [first, asking, answer, assistant("Yes.", reasoning_content="Tell.", weight=1)],
        [first, asking, answer, assistant("<think>\nTell.\n</think>\n\nYes.")],
        [
            first,
            asking,
            answer,
            assistant("Tell.", channel="analysis"),
            assistant("Yes.", channel="final"),
        ],
    ]
    assert [digest(oss.examples(form, TOOLS)) for form in forms] == [digest(plain)] * len(forms)
    bare = [tool["function"] for tool in TOOLS]
    for columns in (
        {"functions": bare},
        {"tools": [{"type": "function", **each} for each in bare]},
    ):
        assert digest(oss.examples(forms[0], columns=columns)) == digest(plain)


def test_parquet_gives_the_tokens_of_json(oss, tmp_path):
    def rows(change=lambda arguments: arguments, **more):
        return [
            {
                "messages": [user("?"), assistant("", tool_calls=[call("rain", change(own))])],
                "tools": TOOLS,
            }
            for own in ({"city": "Oslo", **more}, {"day": "Monday"})
        ]

    def tokens(table):
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        return digest(mxfour.examples(oss.folder, tmp_path / "a.parquet"))

    def of_json(records):
        return digest(e for record in records for e in oss.examples(**record))

    assert tokens(pyarrow.Table.from_pylist(rows())) == of_json(rows())  # structs, with padding
    expected, text, struct = of_json(rows(day=None)), pyarrow.string(), pyarrow.struct
    items = pyarrow.Table.from_pylist(
        [{n: list(map(json.dumps, own)) for n, own in row.items()} for row in rows(day=None)]
    )
    assert tokens(items) == expected
    assert (
        tokens(
            items.cast(
                pyarrow.schema(dict.fromkeys(items.column_names, pyarrow.list_(pyarrow.json_())))
            )
        )
        == expected
    )
    function = struct({"name": text, "arguments": pyarrow.map_(text, text)})
    message = struct(
        {"role": text, "content": text, "tool_calls": pyarrow.list_(struct({"function": function}))}
    )
    mapped = pyarrow.array(
        [row["messages"] for row in rows(lambda own: list(own.items()), day=None)],
        pyarrow.list_(message),
    )
    assert tokens(items.set_column(0, "messages", mapped)) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_parallel_calls(oss, having, order):
    calls = [call("rain", {"city": "Oslo"}), call("sun", {"city": "Rome"})]
    results = [result("rain", {"mm": 4}), result("sun", [1, None])][::order]
    messages = [user("?"), assistant(None, tool_calls=calls), *results, assistant("Go south.")]
    prompts, turns = oss.turns(messages, TOOLS)
    assert turns == [
        called("rain", {"city": "Oslo"}),
        called("sun", {"city": "Rome"}),
        f"{FINAL}Go south.<|return|>",
    ]
    for prompt, name, text in ((prompts[1], "rain", '{"mm": 4}'), (prompts[2], "sun", "[1, null]")):
        assert prompt.endswith(
            f"functions.{name} to=assistant<|channel|>commentary<|message|>{text}{AGAIN}"
        )
    assert oss.text(oss.asked(messages, TOOLS)) == prompts[2]

    prompts, turns = having(CALLING).turns(messages, TOOLS)
    assert (
        turns[0]
        == "".join(f"<tool_call>{json.dumps(c['function'])}</tool_call>" for c in calls)
        + "<|im_end|>"
    )
    assert 'tool\n{"mm": 4}<|im_end|>\n<|im_start|>tool\n[1, null]<|im_end|>' in prompts[1]


def test_a_template_that_takes_arguments_as_text(having):
    model = having(CALLING.replace("c.function | tojson", "c.function.name + c.function.arguments"))
    _, turns = model.turns(
        [user("?"), assistant("", tool_calls=[call("rain", {"city": "Tromsø"})])], TOOLS
    )
    assert turns == ['<tool_call>rain{"city": "Tromsø"}</tool_call><|im_end|>']


def test_a_preamble_is_commentary(oss):
    asking = assistant("One moment.", thinking="Ask.", tool_calls=[call("rain", {})])
    messages = [
        user("?"),
        asking,
        result("rain", "no"),
        assistant("No."),
        user("!"),
        assistant("Yes."),
    ]
    prompts, turns = oss.turns(messages, TOOLS)
    said = f"<|channel|>commentary<|message|>One moment.{AGAIN}" + called("rain", {})
    assert turns[0] == f"{ANALYSIS}Ask.{AGAIN}{said}"
    assert f"{said}<|start|>functions.rain to=assistant" in prompts[2]


def test_a_tools_fields_reach_the_prompt(oss, having):
    place = {
        "type": "object",
        "properties": {"latitude": {"type": "number"}, "nearby": {"$ref": "#/$defs/Place"}},
    }
    reference = {"$ref": "#/$defs/Place"}
    for schema in (
        reference,
        {"anyOf": [reference, {"type": "null"}], "default": None},
        {"type": "array", "items": reference},
    ):
        parameters = {"type": "object", "properties": {"at": schema}, "$defs": {"Place": place}}
        tools = [{"type": "function", "function": {"name": "rain", "parameters": parameters}}]
        (prompt,), _ = oss.turns([user("?"), assistant("!")], tools)
        assert "latitude" in prompt
        assert "nearby" in prompt
    (prompt,), _ = having(CALLING).turns([user("?"), assistant("!")], tools)
    assert prompt.startswith(json.dumps(tools))


def test_instructions_weights_and_efforts(oss):
    both = [{"role": "system", "content": "First."}, {"role": "developer", "content": "Second."}]
    messages = [
        *both,
        user("?"),
        assistant("Wrong.", weight=0),
        user("Again."),
        assistant("Right."),
    ]
    (prompt,), turns = oss.turns(messages)
    assert "First.\n\nSecond." in prompt
    assert "Wrong." in prompt
    assert turns == [f"{FINAL}Right.<|return|>"]
    for columns, settings, effort in (
        ({}, {}, "medium"),
        ({}, {"reasoning_effort": "low"}, "low"),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "low"}, "high"),
        ({"chat_template_kwargs": '{"reasoning_effort": "low"}'}, {}, "low"),
    ):
        (prompt,), _ = oss.turns(messages, columns=columns, **settings)
        assert f"Reasoning: {effort}\n" in prompt
        assert oss.text(oss.asked(messages, columns=columns, **settings)) == prompt
    assert (
        "I am Ada."
        in oss.turns(messages, chat_template_kwargs={"model_identity": "I am Ada."})[0][0]
    )


PAIR = [user("?"), assistant("!")]
LATER = {"role": "system", "content": "Be terse."}


@pytest.mark.parametrize(
    ("messages", "columns", "cause"),
    [
        ([*PAIR, LATER, *PAIR], {}, "leaves out the content of the system message 'Be terse.'"),
        (
            [user("?", name="Ada"), PAIR[1]],
            {},
            "leaves out the name of the user .* --ignore-fields name",
        ),
        ([PAIR[0], assistant("!", score=3)], {}, "leaves out the score of the assistant"),
        ([PAIR[0], assistant("!", weight=0.5)], {}, "weight .* must be 0 or 1"),
        (
            [PAIR[0], assistant("!", thinking="a", reasoning="b")],
            {},
            "reasoning and thinking, which differ",
        ),
        ([PAIR[0], assistant("a", channel="analysis")], {}, "no answer or call follows"),
        (
            [PAIR[0], assistant("", tool_calls=[call("rain", "{")])],
            {},
            "arguments of call 1 of message 2",
        ),
        (
            [PAIR[0], assistant("", tool_calls=[call("rain", {})]), result("sun", "")],
            {},
            "'id-sun' follows no such",
        ),
        ([user([{"type": "image_url"}]), PAIR[1]], {}, "each part of message 1"),
        (PAIR, {"reasoning_effort": "max"}, "must be low, medium or high"),
        (
            PAIR,
            {"chat_template_kwargs": {"enable_thinking": False}},
            "takes no option 'enable_thinking'",
        ),
        (PAIR, {"chat_template_kwargs": {"tools": []}}, "takes no option 'tools'"),
        (PAIR, {"tools": [{"type": "web_search"}]}, "of type 'web_search'"),
        (
            PAIR,
            {"tools": [{"name": "f", "parameters": {"properties": {"a": {"$ref": "#/b"}}}}]},
            "refer to #/b",
        ),
    ],
)
def test_what_cannot_reach_the_tokens_is_named(oss, messages, columns, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        oss.examples(messages, columns=columns)


def test_what_a_plain_template_leaves_out_is_named(having):
    model = having(CHATML)
    for messages, tools, cause in (
        ([PAIR[0], assistant("!", thinking="Hm.")], None, "the reasoning of"),
        ([PAIR[0], assistant("!", tool_calls=[call("rain", {})])], None, "the call's name of"),
        (PAIR, TOOLS, "the tool rain"),
    ):
        with pytest.raises(ValueError, match=f"leaves out {cause}"):
            model.examples(messages, tools)
    with pytest.raises(ValueError, match="leaves out the name of"):
        model.asked([user("?", name="Ada")])
    assert digest(
        model.examples(
            [user("?", name="Ada"), assistant("!", thinking="Hm.")],
            ignore_fields=["Name", "reasoning"],
        )
    ) == digest(model.examples(PAIR))


STRIPPING = CHATML.replace("m.content", "m.content.split('</think>')[-1].lstrip()").replace(
    *OPENING
)


@pytest.mark.parametrize(
    ("template", "opening"),
    [(THINKING, "<think>\n"), (THINKING.replace(*OPENING), ""), (STRIPPING, "")],
    ids=["plain", "opened", "stripped"],
)
@pytest.mark.parametrize("is_inline", [False, True])
def test_a_template_that_drops_earlier_reasoning(having, template, opening, is_inline):
    def answer(reasoning, text):
        return (
            assistant(f"{opening}{reasoning}\n</think>\n\n{text}")
            if is_inline
            else assistant(text, thinking=reasoning)
        )

    model = having(template)
    prompts, turns = model.turns(
        [user("One?"), answer("Hm.", "Uno."), user("Two?"), answer("Ah.", "Dos.")]
    )
    assert turns == [
        f"{opening}Hm.\n</think>\n\nUno.<|im_end|>",
        f"{opening}Ah.\n</think>\n\nDos.<|im_end|>",
    ]
    assert prompts[1] == model.text(model.stock([user("One?"), assistant("Uno."), user("Two?")]))


def test_a_template_without_an_end_token(having):
    template = "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}"
    template += "{{ '<assistant>' if add_generation_prompt }}"
    model = having(template, ["<user>", "<assistant>"])
    messages = [user("One?"), assistant("Uno."), user("Two <assistant>?"), assistant("Dos.")]
    assert model.turns(messages)[1] == ["Uno.<|im_end|>", "Dos.<|im_end|>"]
    mark, own = model.tokenizer.convert_tokens_to_ids(["<user>", "<assistant>"])
    (model.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [mark]}))
    assert model.turns(messages)[1] == ["Uno.<user>", "Dos.<user>"]
    (example,) = model.examples(messages)
    assert (example.tokens == own).sum() == 2  # and not the one that the user spelled out


def sentencepiece():
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Replace("▁", " ")
    backend.train_from_iterator(
        ["user assistant", "a b", "a a", "b ab"],
        trainers.BpeTrainer(initial_alphabet=["\n"], show_progress=False),
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module")
def o200k(data):
    return lzma.decompress((data / "gpt-oss-20b/tokenizer.json.xz").read_bytes()).decode()


@pytest.mark.parametrize("kind", ["o200k", "sentencepiece"])
def test_random_conversations_against_transformers_prompts(having, kind, request):
    """Some answers begin with a space or a newline, which merges with the prompt's end."""
    base = (
        sentencepiece()
        if kind == "sentencepiece"
        else PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(request.getfixturevalue(kind))
        )
    )
    model, draw, conversations = having(CHATML, tokenizer=base), random.Random(0), []
    for turns in [1, 2, 3, 5, 20, 40]:
        texts = ("".join(draw.choices(["a", "b", " ", "\n"], k=3)) + "a" for _ in range(2 * turns))
        conversations.append(
            [
                assistant(text, weight=int(draw.random() < 0.8 or i == 1)) if i % 2 else user(text)
                for i, text in enumerate(texts)
            ]
        )
    path = model.folder.with_name("many.jsonl")
    path.write_text("\n".join(json.dumps({"messages": own}) for own in conversations))
    found = model.split(mxfour.examples(model.folder, path))
    expected = [
        (own[:i], m["content"])
        for own in conversations
        for i, m in enumerate(own)
        if m.get("weight")
    ]
    for (prompt, turn), (history, text) in zip(found, expected, strict=True):
        assert prompt == model.stock(history)
        assert model.text(turn) == f"{text}<|im_end|>"


def test_a_long_text_has_the_tokens_that_it_has_whole(o200k, monkeypatch):
    monkeypatch.setattr(_tokens, "_WINDOW", 300)
    monkeypatch.setattr(_tokens, "_MARGIN", 100)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(o200k))
    text = "".join(
        random.Random(0).choices(
            ["tide", " ", " ", "\n", "12", "潮", "🌊", "'s", "É", ".", "<|end|>"], k=20_000
        )
    )
    assert _tokens.Tokens(tokenizer).encode(text) == tokenizer(text).input_ids


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        THINKING,
        CHATML.replace("m.role }}", "m.role }}{{ loop.index }}", 1).replace(
            "assistant\n", "assistant{{ messages | length + 1 }}\n"
        ),
    ],
    ids=["appending", "rewriting", "counting"],
)
def test_many_turns_give_the_same_as_turn_by_turn(having, template, monkeypatch):
    model = having(template)
    messages = [message for n in range(30) for message in (user(f"{n}?"), assistant(f"{n}!"))]
    quick = model.examples(messages)
    monkeypatch.setattr(_turns, "_FEW_TURNS", 100)
    assert digest(quick) == digest(model.examples(messages))


def test_the_work_is_linear_if_a_template_only_appends(having, monkeypatch):
    model, sizes, render = having(CHATML), [], _render.Renderer.__call__
    monkeypatch.setattr(
        _render.Renderer,
        "__call__",
        lambda self, own, *rest: sizes.append(len(own)) or render(self, own, *rest),
    )
    (example,) = model.examples(PAIR * 300)
    assert example.trained.sum() == 600
    assert sum(sizes) < 30 * 300


def test_a_conversations_examples_are_held_out_together(having, tmp_path):
    model = having(THINKING)
    (tmp_path / "a.jsonl").write_text((json.dumps({"messages": PAIR * 3}) + "\n") * 10)
    found = Data(Source("model", None, model.folder, None), Settings(holdout=0.3), datetime.now())
    found.read([tmp_path / "a.jsonl"], None, print, lambda: None)
    assert (len(found.examples), len(found.held_out)) == (21, 9)
    assert not {e.where for e in found.examples} & {e.where for e in found.held_out}


def test_a_template_that_loops_is_stopped(having, monkeypatch):
    monkeypatch.setattr(_render, "MAX_SECONDS", 0.2)
    model = having(
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}" + CHATML
    )
    with pytest.raises(TimeoutError, match=r"past the limit of 0\.2 seconds"):
        model.examples(PAIR)


def test_the_shared_cases(oss, data):
    """Each trains, or is refused for the one cause that is known."""
    paths = sorted((data.parent / "cases").glob("*.json*"))
    if not paths:
        missing("the cases beside the reference data")
    for path in paths:
        if path.stem == "two-instructions":
            with pytest.raises(
                ValueError, match=r"line 2: .* leaves out the content of the system message"
            ):
                mxfour.examples(oss.folder, path)
        elif "prompts" not in path.stem:
            turns = [oss.text(turn) for _, turn in oss.split(mxfour.examples(oss.folder, path))]
            assert turns
            assert all(turn.endswith(("<|return|>", "<|call|>")) for turn in turns)
