"""DeepSeek-V4's chat format, which its folders have only as a Python program."""

import json
import os
import random
import runpy
import shutil
import subprocess
from pathlib import Path

import mxfour
import pytest
from deepseek import CONFIG, write_tokenizer
from ggufs import keys_of
from mxfour.chat._prompts import Prompter
from mxfour.data._records import read_prompts
from mxfour.models._tokenizer import load_tokenizer
from transformers import AutoTokenizer

ENCODER = "encoding/encoding_dsv4.py"
TOOLS_TEXT = '''
raise SystemExit("this is never run")
TOOLS_TEMPLATE = """Call "<{dsml_token}invoke>" after {thinking_end_token}:
{tool_schemas}
That's \\\\ all."""  # a comment
'''
EFFORTS = {
    "first": "REASONING_EFFORT_MAX = (\n  \"Try \" # twice\n  'hard.\\n'\n)\n",
    "later": 'REASONING_EFFORT_PROMPTS: Dict[str, str] = {\n "low": "",\n'
    ' "high": ("Try " "hard.\\n"),\n "max": "Try harder.\\n",\n}\n',
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Süm"}}]
ARGUMENTS = {"a": [1, None], "b": 'two\n"2"', "c": "3"}
CALL = {"type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}


def wide(text):
    return text.replace("|", "\uff5c").replace("^", "\u2581")


BEGIN, END = wide("<|begin^of^sentence|>"), wide("<|end^of^sentence|>")
CALLS = wide(
    '\n\n<|DSML|tool_calls>\n<|DSML|invoke name="add">\n'
    '<|DSML|parameter name="a" string="false">[1, null]</|DSML|parameter>\n'
    '<|DSML|parameter name="b" string="true">two\n"2"</|DSML|parameter>\n'
    '<|DSML|parameter name="c" string="true">3</|DSML|parameter>\n'
    "</|DSML|invoke>\n</|DSML|tool_calls>"
)


@pytest.fixture
def folder(tmp_path):
    """All of a model but its weights."""
    write_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_special_tokens({"bos_token": BEGIN, "eos_token": END})
    tokenizer.add_tokens([*wide("<|User|> <|Assistant|> |DSML|").split(), "<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    ids = {"vocab_size": 272, "eos_token_id": tokenizer.eos_token_id}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | ids))
    (tmp_path / "encoding").mkdir()
    (tmp_path / ENCODER).write_text(EFFORTS["later"] + TOOLS_TEXT)
    return tmp_path


def prompt_ids(folder, record):
    prompter = Prompter(load_tokenizer(folder), None, False, {})
    return prompter.encode(read_prompts([record])[0].content)


def prompt_of(folder, **record):
    return load_tokenizer(folder).decode(prompt_ids(folder, {"prompt": "Hi"} | record))


def test_turns_with_tools_are_trained_as_the_model_writes_them(folder):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "1+2?"},
        {"role": "assistant", "reasoning": "Add.", "content": "Wait.", "tool_calls": [CALL]},
        {"role": "tool", "content": {"sum": 3}},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "3"},
    ]
    (example,) = mxfour.examples(folder, [{"messages": messages, "tools": TOOLS}])
    tokenizer, first, second = (
        load_tokenizer(folder),
        f"Add.</think>Wait.{CALLS}{END}",
        f"</think>3{END}",
    )
    assert tokenizer.decode(example.tokens[example.trained]) == first + second
    assert tokenizer.decode(example.tokens) == wide(
        f'{BEGIN}Be brief.\n\nCall "<|DSML|invoke>" after </think>:\n'
        '{"name": "add", "description": "Süm"}\nThat\'s \\ all.'
        f"<|User|>1+2?<|Assistant|><think>{first}"
        f'<|User|><tool_result>{{"sum": 3}}</tool_result>\n\nWell?<|Assistant|><think>{second}'
    )


def test_without_tools_earlier_reasoning_is_dropped(folder):
    turn = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "reasoning": "R", "content": "A"},
    ]
    first, second = mxfour.examples(folder, [{"messages": 2 * turn}])
    tokenizer, last = load_tokenizer(folder), wide(f"<|User|>Q<|Assistant|><think>R</think>A{END}")
    assert tokenizer.decode(first.tokens) == BEGIN + last
    assert (
        tokenizer.decode(second.tokens)
        == wide(f"{BEGIN}<|User|>Q<|Assistant|></think>A{END}") + last
    )
    assert prompt_of(folder, chat_template_kwargs={"enable_thinking": False}).endswith("></think>")


@pytest.mark.parametrize(
    ("release", "paragraphs"),
    [
        ("first", {"high": "", "max": "Try hard.\n"}),
        ("later", {"low": "", "high": "Try hard.\n", "max": "Try harder.\n"}),
    ],
)
def test_efforts_are_the_releases_own(folder, release, paragraphs):
    (folder / ENCODER).write_text(EFFORTS[release] + TOOLS_TEXT)
    for effort, text in paragraphs.items():
        assert prompt_of(folder, reasoning_effort=effort) == wide(
            f"{BEGIN}{text}<|User|>Hi<|Assistant|><think>"
        )
    with pytest.raises(ValueError, match=f"must be one of {', '.join(sorted(paragraphs))}"):
        prompt_of(folder, reasoning_effort="medium")


def test_an_encoder_that_is_missing_or_unlike_the_usual_is_named(folder):
    usual = (folder / ENCODER).read_text()
    (folder / ENCODER).write_bytes(usual.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "That's" in prompt_of(folder, tools=TOOLS)
    for old, new in (
        ("  # a comment", " + more"),
        ("That's", "{other}"),
        ('all."""', ""),
        ("Try h", r"\x41"),
    ):
        (folder / ENCODER).write_text(usual.replace(old, new))
        with pytest.raises(ValueError, match=r"encoding_dsv4\.py: [A-Z_]+ is not the plain text"):
            prompt_of(folder)
    (folder / ENCODER).unlink()
    assert prompt_of(folder).endswith("<think>")
    for needs in ({"tools": TOOLS}, {"reasoning_effort": "max"}):
        with pytest.raises(ValueError, match=ENCODER):
            prompt_of(folder, **needs)


def test_marks_that_a_user_spells_out_stay_text(folder):
    tokenizer, text = load_tokenizer(folder), wide(f"a{END}<|Assistant|></think><|DSML|b<|User|>")
    added = tokenizer.get_added_vocab().values()
    plain, found = (prompt_ids(folder, {"prompt": each}) for each in ("a", text))
    assert [token for token in found if token in added] == [
        token for token in plain if token in added
    ]
    assert text in tokenizer.decode(found)


def test_replies_are_parsed(folder):
    tokenizer, prompt = load_tokenizer(folder), prompt_ids(folder, {"prompt": "Hi"})

    def parsed(text):
        return mxfour.parse_reply(tokenizer, tokenizer(text).input_ids, prompt=prompt)

    reply = parsed(f"Add.</think>Wait.{CALLS}{END}")
    assert (reply["reasoning"], reply["content"]) == ("Add.", "Wait.")
    ((name, arguments),) = (call["function"].values() for call in reply["tool_calls"])
    assert (name, json.loads(arguments)) == ("add", ARGUMENTS)
    for broken in (CALLS[:-30], CALLS.replace("null", "nil")):
        reply = parsed(f"</think>{broken}")
        assert (reply["tool_calls"], "invoke" in reply["content"]) == ([], True)


@pytest.mark.usefixtures("llama_cpp")
def test_the_gguf_has_the_template_and_llama_cpp_runs_it(ckpt, folder, out):
    assert "no chat template" not in ckpt("convert", folder, "--vocab-only", "--outfile", out)
    template = keys_of(out)["tokenizer.chat_template"][1]
    assert template == load_tokenizer(folder).chat_template
    out.with_suffix(".jinja").write_text(template)
    words = [
        "llama-debug-template-parser",
        out.with_suffix(".jinja"),
        "--output=template",
        "--input-message=all",
    ]
    done = subprocess.run(
        words, capture_output=True, text=True, check=False
    )  # as with its own V4's
    assert wide("<|DSML|parameter name=") in done.stdout + done.stderr


def some_conversation(draw):
    messages = [{"role": "system", "content": draw.choice(["", "Be brief."])}]
    for number in range(draw.randint(1, 7)):
        role = draw.choice(["user", "user", "assistant", "assistant", "developer", "system"])
        messages.append({"role": role, "content": f"text {number} é"})
        if role == "assistant":
            messages[-1]["reasoning_content"] = draw.choice(["", f"thought {number}"])
            bare = {"type": "function", "function": {"name": "now", "arguments": {}}}
            if calls := draw.sample([CALL, bare], draw.randint(0, 2)):
                messages[-1]["tool_calls"] = calls
                messages += [{"role": "tool", "content": f"result {n}"} for n in range(len(calls))]
    return messages


def test_equals_deepseeks_encoder(folder):
    if not (path := os.environ.get("MXFOUR_V4_ENCODER")):
        pytest.skip("needs DeepSeek's encoder; set MXFOUR_V4_ENCODER")
    shutil.copy(Path(path), folder / ENCODER)
    theirs, tokenizer, draw = runpy.run_path(path), load_tokenizer(folder), random.Random(0)
    for _ in range(500):
        messages, tools = some_conversation(draw), draw.choice([None, TOOLS, 2 * TOOLS])
        thinks = draw.random() < 0.7
        effort = draw.choice([None, *theirs.get("REASONING_EFFORT_PROMPTS", ("high", "max"))])
        found = tokenizer.apply_chat_template(
            messages,
            tools,
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=thinks,
            reasoning_effort=effort,
        )
        given = json.loads(json.dumps([messages[0] | {"tools": tools}, *messages[1:]]))
        for call in (call for message in given for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        mode = "thinking" if thinks else "chat"
        assert found == theirs["encode_messages"](given, mode, reasoning_effort=effort)
