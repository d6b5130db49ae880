import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from attention import Recipe
from datamodules import Tokenizer
from decoder import Architecture, Decoder, Sampling, Shape
from lightning_modules import complete, load_model
from lightning_modules.inference.completion import encode_prompt, stream
from tests.runs import stories, summary


def test_streamed_pieces_add_up_to_the_text_cut_at_its_first_stop():
    # An untrained byte-level model, so that characters arrive in halves.
    tokenizer = Tokenizer.train([stories(20, seed=0)], 280)
    decoder = Decoder(Architecture(Recipe.parse("mqa"), 280, Shape(layers=1, width=16), init="fan_in"))
    generator, prompt, stopped = random.Random(0), encode_prompt(tokenizer, "naïve"), 0
    for seed in range(25):
        sampling = Sampling(temperature=2.0, seed=seed)
        (free,) = complete(decoder, tokenizer, [prompt], 24, sampling)
        assert free.text == tokenizer.decode([id for id in free.ids if id != tokenizer.eos_id])
        pieces = [free.text[start : start + 2] for start in range(len(free.text) - 1)]
        stop = generator.choice([piece for piece in pieces if "\ufffd" not in piece] or ["none"])
        (cut,) = complete(decoder, tokenizer, [prompt], 24, sampling, stop=[stop, "never this"])
        assert cut.text == free.text.partition(stop)[0]
        assert "".join(stream(decoder, tokenizer, prompt, 24, sampling, [stop, "never this"])) == cut.text
        stopped += cut.stopped
    assert stopped > 15


def test_generate_prints_only_the_continuation(lightning, tiny):
    output = lightning("fit", *tiny, "--trainer.max_steps=40", "--run_dir=run", "--sample_tokens=12")
    assert summary("run")["samples"][0]["text"].splitlines()[0] in output.out.partition("A sample:")[2]
    decoder, tokenizer = load_model("run")
    ids = [tokenizer.eos_id, *tokenizer.encode("the cat")]
    for _ in range(3):
        ids.append(int(decoder(torch.tensor([ids]))[0, -1].argmax()))
    expected = tokenizer.decode(ids[-3:])
    assert lightning("generate", "run", "--prompt=the cat", "--max_new_tokens=3").out == expected + "\n"
    line = lightning("generate", "run/checkpoints/last.ckpt", "--prompt=the cat", r"--stop=\n")
    assert line.out.count("\n") == 1
    assert "trained on 16" in line.err
    sampled = [lightning("generate", "run", "--top_k=20", f"--seed={seed}").out for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]

    assert "chat template" in lightning("generate", "run", "--chat", status=2).err
    assert "top_p" in lightning("generate", "run", "--top_p=2", status=2).err
    assert "--max_new" in lightning("generate", "run", "--max_new=2", status=2).err
    whole = Path("run/checkpoints/last.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    assert "truncated" in lightning("generate", "cut.ckpt", status=2).err


@pytest.mark.slow
def test_smollm2_writes_transformers_greedy_text_in_a_batch():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    prompts = ["The capital of France is", "def fibonacci(n):\n    ", "Once"]
    found = [completion.text for completion in complete(*load_model(name), prompts, 16)]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    for prompt, text in zip(prompts, found, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.slow
def test_a_compiled_step_generates_the_same_text(lightning, tiny, monkeypatch):
    lightning("fit", *tiny, "--trainer.max_steps=40", "--model.window=[null,4]", "--run_dir=run")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=(counter := CompileCounter())))
    flags = "generate", "run", "--prompt=the cat", "--max_new_tokens=12", "--top_k=20"
    assert lightning(*flags, "--compile").out == lightning(*flags).out
    assert counter.frame_count == 1
