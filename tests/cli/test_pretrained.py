"""`--model` with a published model, on tiny checkpoints that transformers wrote."""

import csv
import io
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import jaxnet as jn
from jaxnet.cli import answers, choosing

CHECKPOINTS = Path(__file__).parents[1] / "models/checkpoints"
READING = {"target": None, "task": None, "size": None, "drop": [], "split_by": None, "header": None}
FLAGS = dict.fromkeys(["model", "epochs", "batch_size", "learning_rate"])
FLAGS |= {"optimizer": "adamw", "seed": 0, "precision": "float32"}

pytestmark = pytest.mark.usefixtures("no_pictures", "command", "in_haste")


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def photos(side=64):
    for name, colour in {"red": (250, 0, 0), "blue": (0, 0, 250)}.items():
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number in range(15):
            Image.new("RGB", (side + number, side), (colour[0], number, colour[2])).save(f"photos/{name}/{number}.png")


def encoder():
    shutil.copytree(CHECKPOINTS / "BertForSequenceClassification", "Base")
    Path("Base/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nbad\nvery\nthing\n")


def language_model():
    """Its tokens are single characters."""
    shutil.copytree(CHECKPOINTS / "LlamaForCausalLM", "Base")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {"<pad>": 0, "\n": 1, "<end>": 2} | {letter: 3 + at for at, letter in enumerate("abcdxy")}
    described = {"version": "1.0", "added_tokens": [{"id": 2, "content": "<end>", "special": True, **flags}]}
    described |= {"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    Path("Base/tokenizer.json").write_text(json.dumps(described))


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def last_line(outcome):
    return outcome.out.splitlines()[-1]


def test_photographs_start_from_a_pretrained_network_and_small_images_do_not(monkeypatch):
    monkeypatch.setattr(choosing, "PHOTO_MODEL", name := str(CHECKPOINTS / "ResNetForImageClassification"))
    photos()
    data, settings = choosing.choose("photos", None, READING, FLAGS)
    assert (settings.model, data.encoding.shape) == (name, (224, 224, 3))
    assert choosing.choose("photos", None, READING | {"size": 32}, FLAGS)[1].model == "cnn"
    photos(side=32)
    assert choosing.choose("photos", None, READING, FLAGS)[1].model == "cnn"


def test_without_a_network_photographs_train_from_scratch(command, capsys):
    photos()
    data, settings = choosing.choose("photos", None, READING, FLAGS)
    out = capsys.readouterr().out
    assert "Downloading timm/resnet18.a1_in1k" in out and "from scratch" in out
    assert (settings.model, data.encoding.shape) == ("cnn", (64, 64, 3))
    assert "Check the network" in command("train", "photos", "--model", "timm/resnet18.a1_in1k", fails=True).err


def test_a_model_is_refused_data_of_another_kind(command):
    encoder()
    Path("t.csv").write_text("x,y\n" + "".join(f"{n / 7},{'ab'[n % 2]}\n" for n in range(30)))
    for model, cause in [
        ("Base", "no column holds sentences"),
        (CHECKPOINTS / "ViTForImageClassification", "learns from images"),
        ("gpt2", "OWNER/NAME"),
    ]:
        assert cause in command("train", "t.csv", "--target", "y", "--model", model, fails=True).err


def test_records_are_split_by_their_prompts():
    language_model()
    tokenize, prompts = jn.models.tokenizer("Base"), [a + b + c for a in "abc" for b in "abc" for c in "abc"]
    write_records("r.jsonl", [{"q": prompt, "a": prompt, "n": 1} for prompt in prompts * 2])
    with pytest.raises(ValueError, match="q, a, n, name the answer with --target"):
        answers.load_answers("r.jsonl", tokenize, 0.1)
    data = answers.load_answers("r.jsonl", tokenize, 0.1, "a", ("n",))
    said = [set(tokenize.decode(tokens).split("<end>")[:-1]) for tokens in data.arrays.values()]
    assert sorted(answer for part in said for answer in part) == prompts
    assert data.notes[-1] == "The model does not see the fields n."
    write_records("r.jsonl", [{"prompt": "a", "completion": "b"}] * 30 + [{"prompt": "a"}])
    with pytest.raises(ValueError, match="Line 31 .* no field 'completion'"):
        answers.load_answers("r.jsonl", tokenize, 0.1)


def test_a_chat_stays_with_the_chats_that_continue_it():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    other = {"messages": [{"role": "user", "content": "x"}, *turns[1:]]}
    records = [{"messages": turns}, {"messages": turns[:2]}, {"prompt": "a", "answer": "y"}, other]
    openings = answers._openings([*records, {"prompt": "", "answer": "y"}], "prompt", "answer")
    assert len(set(openings[:3])) == 1 and len(set(openings)) == 3


def test_rows_with_one_text_stay_on_one_side_for_an_encoder():
    encoder()
    rows = [f"{np.sin(n)},very good thing word{n % 100},{n % 100 % 2}\n" for n in range(300)]
    Path("t.csv").write_text("price,review,liked\n" + "".join(rows))
    data, _ = choosing.choose("t.csv", None, READING | {"target": "liked"}, FLAGS | {"model": "Base"})
    assert sum(len(set(data.column("review", part))) for part in ("train", "validation", "test")) == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kept", "tuned"), [("ResNet", "stage_1", "stage_2"), ("Dinov2", "embed", "block_0")]
)
def test_an_image_model_is_tuned_and_needs_its_source_no_more(command, same, family, kept, tuned):
    photos(side=8)
    shutil.copytree(CHECKPOINTS / f"{family}ForImageClassification", "Base")
    flags = ["train", "photos", "--model", "Base", "--size", 16, "--learning-rate", 0.1, "--out", "run"]
    score = last_line(command(*flags))
    assert last_line(again := command(*flags)) == score and "Resuming" in again.out
    before, (model, after) = jn.models.pretrained("Base")[1], jn.models.pretrained("run/pretrained")
    assert model.labels == ("blue", "red")
    same(after[kept], before[kept])
    with pytest.raises(AssertionError):
        same(after[tuned], before[tuned])
    shutil.rmtree("Base")
    assert last_line(command("evaluate", "run", "photos")) == score
    (row,) = csv.DictReader(io.StringIO(command("predict", "run", "photos/red/0.png", "--probabilities").out))
    red = np.full((1, 16, 16, 3), (250, 0, 0), np.uint8)
    expected = softmax(model.apply(after, red, model.init_buffers(red))[0])[1]
    assert float(row["probability_red"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_an_encoder_learns_from_a_column_of_text(command):
    encoder()
    rows = [f"{n % 7},very {('good', 'bad')[n % 2]} thing word{n},{('yes', 'no')[n % 2]}\n" for n in range(100)]
    Path("t.csv").write_text("day,review,liked\n" + "".join(rows))
    trained = command("train", "t.csv", "--target", "liked", "--model", "Base", "--learning-rate", 0.03, "--out", "run")
    assert "reads only the text in 'review'" in trained.out
    shutil.rmtree("Base")
    assert last_line(command("evaluate", "run", "t.csv")) == last_line(trained)
    Path("new.csv").write_text("tag,review\nA,very bad thing too\nB,very good thing too\n")
    rows = csv.DictReader(io.StringIO(command("predict", "run", "new.csv", "--id", "tag").out))
    assert [(row["tag"], row["class"]) for row in rows] == [("A", "no"), ("B", "yes")]


@pytest.mark.slow
def test_a_language_model_learns_to_answer_with_adapters(command):
    language_model()
    write_records("r.jsonl", [{"prompt": a + b + c, "answer": "x"} for a in "abcd" for b in "abcd" for c in "abcd"])
    trained = command("train", "r.jsonl", "--model", "Base", "--learning-rate", 0.1, "--out", "run")
    shutil.rmtree("Base")
    assert last_line(command("evaluate", "run", "r.jsonl")) == last_line(trained)
    assert command("sample", "run", "--prompt", "abc", "--temperature", 0, "--length", 4).out == "x\n"
    assert all("lora" in path for path, _ in jn.tree.named_leaves(jn.load("run/model.safetensors")))
    # Half of the answers' tokens are x, and half are the end.
    assert json.loads(Path("run/metrics.json").read_text())["baseline_loss"] == pytest.approx(np.log(2))
    write_records("new.jsonl", [{"prompt": "a", "answer": "y"}])
    assert "All of new.jsonl" in command("evaluate", "run", "new.jsonl").out
