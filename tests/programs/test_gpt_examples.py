"""The two GPT examples, on small texts and models that the tests write."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from peers import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import minigrad as mg

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "the naïve fox — jumps\n" * 40
SMALL = "--layers 1 --heads 2 --width 16 --context 8 --batch 4 --steps 6 --every 2 --sample 30"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example as a script in an empty folder, and gives what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def char_gpt(run):
    Path("text.txt").write_text(TEXT, "utf-8")
    return lambda options: run("char_gpt.py", "text.txt", *SMALL.split(), *options.split())


def test_char_gpt_learns_writes_and_draws(char_gpt):
    output = char_gpt("--eager --steps 200 --every 100 --top-k 1")
    assert float(re.search(r"Validation loss: ([\d.]+)", output)[1]) < np.log(len(set(TEXT))) - 1
    assert len(sample := output.split("\n\n", 1)[1]) == 32 and set(sample) <= set(TEXT)
    assert Path("char-gpt-loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("mode", ["--eager", pytest.param("", marks=pytest.mark.large)])
def test_char_gpt_resumes_bit_for_bit(char_gpt, monkeypatch, mode):
    def save_and_stop(*args, save=mg.save):
        save(*args)
        raise KeyboardInterrupt

    unbroken = char_gpt(f"{mode} --checkpoint unbroken")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped"):
        patch.setattr(mg, "save", save_and_stop)
        char_gpt(f"{mode} --checkpoint broken")
    resumed = char_gpt(f"{mode} --checkpoint broken")
    assert "after step 2" in resumed and resumed.endswith(unbroken[unbroken.index("Validation") :])
    assert Path("broken").read_bytes() == Path("unbroken").read_bytes()


def test_char_gpt_refuses_what_it_cannot_use(char_gpt):
    char_gpt("")  # the one quick run that is compiled
    mg.save({"weight": mg.ones(1)}, "other")
    for options, data, cause in [
        ("--width 8", TEXT.encode(), "trained with --width 16, not 8"),
        ("", TEXT.upper().encode(), "trained with another text"),
        ("--checkpoint other", TEXT.encode(), "not a checkpoint"),
        ("--checkpoint text.txt", TEXT.encode(), "text.txt"),
        ("", TEXT.encode("cp1252"), "not utf-8 text at byte 6; name its --encoding"),
        ("", b"PK\3\4\0\0" * 50, "not plain text"),
        ("", b"", "has 0 characters"),
    ]:
        Path("text.txt").write_bytes(data)
        with pytest.raises(SystemExit, match=cause):
            char_gpt(options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_char_gpt_reads_text_as_people_save_it(tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    read_text = runpy.run_path(str(EXAMPLES / "char_gpt.py"))["read_text"]
    assert read_text(path, encoding if encoding == "cp1252" else None) == TEXT


@pytest.fixture
def gpt2(tmp_path):
    """A folder with a random GPT-2, whose ten tokens are the digits."""
    config = {"model_type": "gpt2", "n_embd": 12, "n_head": 3, "n_layer": 2, "layer_norm_epsilon": 1e-3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    block = {"ln_1": (12,), "attn.c_attn": (12, 36), "attn.c_proj": (12, 12)}
    block |= {"ln_2": (12,), "mlp.c_fc": (12, 48), "mlp.c_proj": (48, 12)}
    layers = {f"h.{i}.{name}": shape for i in range(2) for name, shape in block.items()} | {"ln_f": (12,)}
    shapes = {"wte.weight": (10, 12), "wpe.weight": (6, 12), "h.0.attn.bias": (1, 1, 6, 6)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    torch.manual_seed(0)
    weights = {f"transformer.{name}": torch.randn(shape) / 2 for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({str(digit): digit for digit in range(10)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def reference_logits(folder, ids):
    """GPT-2 in plain PyTorch, straight from the file."""
    config = json.loads((folder / "config.json").read_text())
    w = {key.removeprefix("transformer."): value for key, value in load_file(folder / "model.safetensors").items()}

    def norm(name, x):
        return torch.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], config["layer_norm_epsilon"])

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    future = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    for h in (f"h.{i}" for i in range(config["n_layer"])):
        qkv = dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
        q, k, v = qkv.view(len(ids), 3, config["n_head"], -1).permute(1, 2, 0, 3)
        attended = (q @ k.mT / q.shape[-1] ** 0.5 + future).softmax(-1) @ v
        x = x + dense(f"{h}.attn.c_proj", attended.transpose(0, 1).flatten(1))
        hidden = torch.nn.functional.gelu(dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x)), approximate="tanh")
        x = x + dense(f"{h}.mlp.c_proj", hidden)
    return (norm("ln_f", x) @ w["wte.weight"].T).numpy()


def assert_logits_agree(name, prompt, tolerance):
    example = runpy.run_path(str(EXAMPLES / "pretrained.py"))
    model, tokenizer, _ = example["load"](folder := example["find"](name))
    ids = tokenizer.encode(prompt).ids
    logits = [model(mg.tensor(ids[: last + 1])).numpy() for last in range(len(ids))]
    assert_allclose(logits, reference_logits(folder, ids), rtol=0, atol=tolerance)


def test_pretrained_gives_pytorchs_logits(gpt2):
    assert_logits_agree(gpt2, "3 1 4 1 5 9", 1e-5)


def test_pretrained_continues_a_prompt_past_its_context(gpt2, run):
    ids = [2, 7, 1]
    for _ in range(6):
        ids.append(int(reference_logits(gpt2, ids[-6:])[-1].argmax()))
    assert run("pretrained.py", "2 7 1", "--model", gpt2, "--tokens", 6, "--top-k", 1).split() == list(map(str, ids))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", '{"model_type": "bert"}', "model_type is 'bert'"),
        ("config.json", '{"n_embd": 12, "n_head": 3, "n_layer": 3}', "lack 'h.2.ln_1.weight'"),
        ("model.safetensors", "cut short", "model.safetensors"),
        ("tokenizer.json", "{", "tokenizer.json: "),
        ("tokenizer.json", None, "lacks tokenizer.json"),
    ],
)
def test_pretrained_names_what_is_wrong_with_a_folder(gpt2, run, name, content, cause):
    (gpt2 / name).write_text(content) if content else (gpt2 / name).unlink()
    with pytest.raises(SystemExit, match=cause):
        run("pretrained.py", "--model", gpt2)


@pytest.mark.large
def test_distilgpt2_gives_pytorchs_logits():
    assert_logits_agree("distilbert/distilgpt2", "The history of mathematics begins with counting.", 5e-4)
