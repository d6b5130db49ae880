"""What generation needs from a tokenizer: the prefix, the stops and the chat format."""

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from datamodules import DataError, Tokenizer
from lightning_modules.inference.export import export_model
from lightning_modules.models import open_model

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("No tools here") }}{% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {%- generation %}{{ message | tojson(indent=1) }}{% endgeneration -%}
    {{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ strftime_now("%%") }}>{% endif %}"""
MESSAGES = [{"role": "system", "content": ""}, {"role": "user", "content": "<é> & 'b'"}]


@pytest.fixture
def chat_model(saved, edit, tokenizer, tmp_path):
    """Like Llama 3: a BOS of its own, and a second stop."""
    saved()
    backend = Tokenizer.from_dict(tokenizer.to_dict()).backend
    backend.post_processor = TemplateProcessing(single="# $A", special_tokens=[("#", 3)])
    backend.save(str(tmp_path / "model/tokenizer.json"))
    edit("tokenizer_config.json", bos_token="#", eos_token="<|endoftext|>", chat_template=TEMPLATE)
    edit("generation_config.json", eos_token_id=[7, 0])
    return tmp_path / "model"


def test_a_models_conventions_survive_checkpoints_and_export(chat_model, tmp_path):
    export_model(chat_model, tmp_path / "out")
    for folder in (chat_model, tmp_path / "out"):
        ours = Tokenizer.from_dict(open_model(folder).tokenizer.to_dict())
        theirs = AutoTokenizer.from_pretrained(folder)
        assert (ours.prefix_ids, ours.stop_ids) == ((3,), (0, 7))
        assert [*ours.prefix_ids, *ours.encode("the cat")] == theirs("the cat").input_ids
        for prompt in (True, False):
            expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=prompt, tokenize=False)
            assert ours.chat(MESSAGES, prompt) == expected


def test_a_model_pretrained_here_opens_with_the_end_of_text(chat_model, tokenizer):
    borrowed = Tokenizer.load(chat_model)
    older = {key: value for key, value in tokenizer.to_dict().items() if not key.endswith("_ids")}
    for one in (tokenizer, borrowed, Tokenizer.from_dict(older)):
        assert (one.prefix_ids, one.stop_ids) == ((0,), (0,))


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), (TEMPLATE, "No tools here"), ("{{ messages.append(1) }}", "unsafe")],
    ids=["none", "refusing", "sandboxed"],
)
def test_a_chat_that_cannot_be_rendered_says_why(tokenizer, template, cause):
    with pytest.raises(DataError, match=cause):
        Tokenizer(tokenizer.backend, 0, chat_template=template).chat([{"role": "tool", "content": "1"}])
