import json
import shutil

import pytest
import transformers

from lockstep.models.checkpoint.folder import open_folder
from tests.checkpoints import BOS_ID, require_transformers_5, update_json

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind, é"},
    {"role": "user", "content": " green tea?\n"},
    {"role": "assistant", "content": "It is cold"},
    {"role": "user", "content": "🦉"},
]
DIALECT = """{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {{ message | tojson(indent=1, sort_keys=true) }}{{ eos_token }}{{ pad_token }}
{% endfor %}
{{ state.turns }} {{ tools is none }} {{ strftime_now("%%") }} {{ add_generation_prompt }}
"""


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    update_json(folder / "tokenizer_config.json", "chat_template")
    return folder


def load(folder, **settings):
    update_json(folder / "tokenizer_config.json", **settings)
    return open_folder(folder).tokenizer()


def encode_in_transformers(reference):
    return reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)


def test_encodes_as_transformers_does(tokenizer, reference, kind):
    if kind == "converted":
        require_transformers_5("adds a space after every special token")
    if reference.chat_template:
        assert tokenizer.encode_chat(MESSAGES) == encode_in_transformers(reference)
    else:
        with pytest.raises(ValueError, match="no chat template"):
            tokenizer.encode_chat(MESSAGES)


def test_the_dialect_is_that_of_transformers(folder):
    ids = load(folder, chat_template=DIALECT).encode_chat(MESSAGES)
    assert ids == encode_in_transformers(transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(("template", "count"), [("{{ bos_token }}hi", 1), ("hi", 0)])
def test_only_the_template_writes_bos(folder, template, count):
    tokenizer = load(folder, chat_template=template)
    assert tokenizer.encode("hi").count(BOS_ID) == 1
    assert tokenizer.encode_chat(MESSAGES).count(BOS_ID) == count


def test_every_place_for_a_template(folder):
    def rendered(**settings):
        tokenizer = load(folder, **settings)
        return tokenizer.decode(tokenizer.encode_chat(MESSAGES))

    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert rendered() == "json"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    assert rendered(chat_template=named) == "named"
    (folder / "chat_template.jinja").write_text("own\nfile", encoding="utf-8-sig", newline="\r\n")
    assert rendered() == "own\nfile"


def test_text_parts_are_joined(with_tokenizer):
    _, tokenizer = with_tokenizer("byte level")
    parts = [{"type": "text", "text": "green"}, {"type": "text", "text": " tea"}]
    expected = tokenizer.encode_chat([{"role": "user", "content": "green tea"}])
    assert tokenizer.encode_chat([{"role": "user", "content": parts}]) == expected


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ([], "empty"),
        ("hello", "must be a list"),
        ([MESSAGES[0], "hello"], r"messages\[1\] must be a dict"),
        ([{"content": "hello"}], r"messages\[0\] needs a role"),
        ([{"role": "user"}], r"messages\[0\] needs content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "text parts"),
    ],
)
def test_malformed_messages_are_named(with_tokenizer, messages, named):
    with pytest.raises((TypeError, ValueError), match=named):
        with_tokenizer("byte level")[1].encode_chat(messages)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "not valid, line 2"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_spoils_only_chat(folder, template, named):
    tokenizer = load(folder, chat_template=template)
    with pytest.raises(ValueError, match=named):
        tokenizer.encode_chat(MESSAGES)
    assert tokenizer.decode(tokenizer.encode("hi"), skip_special_tokens=True) == "hi"
