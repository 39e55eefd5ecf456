"""What each trainer says of its data before it trains."""

import json

from tests import harness
from tests.data.saving import picture, save
from tests.grpo.runs import own_problems, random_model
from tests.trainers import runs


def dry_run(name, tmp_path, capsys, *flags):
    """The summary's lines, by their headings."""
    harness.run(name, tmp_path / "out", "--dry-run", *flags)
    assert not (tmp_path / "out").exists()
    said = {}
    for line in capsys.readouterr().out.splitlines():
        said.setdefault(line[:11].strip(), []).append(line[11:])
    return said


def test_the_language_model_says_what_it_read(tmp_path, capsys):
    for split, count in (("train", 30), ("validation", 2), ("test", 3)):
        rows = [{"url": "u", "text": f"{split} \x1b[2J{n:02}"} for n in range(count)]
        save(tmp_path / f"set/{split}.jsonl.gz", rows + [{"url": "u", "text": None}] * (count > 9))
    said = dry_run("language_model", tmp_path, capsys, "--data", tmp_path / "set")
    assert said["training"] == ["389 tokens, from 30 documents of train.jsonl.gz"]
    assert said["held out"] == ["36 tokens, from validation.jsonl.gz"]
    assert said["unused"] == ["test.jsonl.gz", "the column url"]
    assert said["skipped"] == ["1 row: train.jsonl.gz, line 31 has an empty or null text"]
    assert said["example"] == [rf"train \x1b[2J{n:02}\n" for n in range(5)]


def test_the_classifier_says_what_it_read(tmp_path, capsys):
    for name in ("train/a/0", "train/b/0", "train/b/1", "val/b/0", "test/0"):
        picture(tmp_path / f"set/{name}.png")
    said = dry_run("image_classifier", tmp_path, capsys, "--data", tmp_path / "set")
    assert said["training"] == ["3 images, labelled by their folders"]
    assert (said["classes"], said["unused"]) == (["2: a, b"], ["1 image in test"])
    assert "none of a" in said["held out"][1]
    assert said["example"][0] == "train/a/0.png, as 28 × 28 × 3 values from 200 to 200  →  a"


def test_grpo_says_what_it_read(tmp_path, capsys):
    rows = [{"Body": f"Al has {n}.", "Question": "And 1?", "Answer": n + 1} for n in range(30)]
    rows[3]["Answer"] = "Well, that would depend upon whom you happen to ask about it today"
    train = save(tmp_path / "svamp.csv", rows)
    held_out = save(tmp_path / "aime.parquet", [{"problem": "Hard?", "answer": 204}])
    flags = ("--model", random_model(tmp_path / "model", "llama"), "--val-data", held_out)
    said = dry_run("grpo_math", tmp_path, capsys, "--data", train, *flags)
    assert said["training"] == ["29 problems, from svamp.csv"]
    assert said["held out"] == ["1 problem, from aime.parquet"]
    assert said["columns"][0] == "question=Body+Question, answer=Answer"
    assert said["skipped"][1].startswith("svamp.csv, line 5: the answer 'Well, ")
    assert said["end token"][0].startswith("<|endoftext|> (id 0)")
    assert said["example"][0] == r"Q: Al has 0.\nAnd 1? A:  →  1"


def test_grpo_leaves_out_a_huge_row_without_tokenising_it(tmp_path, capsys, monkeypatch):
    """A tokenizer takes some hundred bytes of memory for each character of one text."""
    import transformers

    lengths, encode = [], transformers.PreTrainedTokenizerBase.encode

    def measured(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "encode", measured)
    rows, huge = [{"question": f"{n}?", "answer": "1"} for n in range(9)], "word " * 250_000
    rows += [{"question": huge, "answer": "1"}, {"question": "Why?", "answer": huge}]
    flags = ("--model", random_model(tmp_path / "model", "llama"), *own_problems(tmp_path))
    said = dry_run("grpo_math", tmp_path, capsys, *flags, "--data", save(tmp_path / "a.json", rows))
    assert "has an answer of more than 1,048,576 characters" in said["skipped"][0]
    assert said["skipped"][1] == "1 training problem past --max-prompt"
    assert 0 < max(lengths) < 100


def test_the_held_out_loss_is_that_of_val_data(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 500)
    (tmp_path / "b.txt").write_text("xyz" * 20)
    flags = ("--data", tmp_path / "a.txt", "--val-data", tmp_path / "b.txt", "--steps", 30)
    out = runs.train("language_model", tmp_path / "out", *flags)
    metrics = harness.record(out)["metrics"]
    assert metrics["val_tokens"] == 61  # with the newline before it
    assert metrics["val_loss"] > 4 > 1 > runs.curve(out)[-1]


def test_the_end_token_is_the_one_that_the_tokenizers_own_config_names(tmp_path):
    import tokenizers

    vocabulary = {"word": 0, "<|endoftext|>": 1, "<end▁of▁sentence>": 2}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="word"))
    made.save(str(tmp_path / "tokenizer.json"))
    config = {"eos_token": {"content": "<end▁of▁sentence>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    load = harness.sibling("language_model", "tokens").load
    assert load(str(tmp_path)).separator == [2]
    assert load(str(tmp_path), "<|endoftext|>").separator == [1]


def test_a_resumed_run_gets_its_own_tokenizer_when_the_hub_has_a_newer_one(tmp_path, monkeypatch):
    """The Hub is a mock, which serves two folders."""
    import tokenizers

    (tmp_path / "a.txt").write_text("one two " * 100)
    flags = ("--data", tmp_path / "a.txt", "--tokenizer", "someone/tokenizer", "--nproc", 1)
    for steps, newest in enumerate(("old", "new"), 1):
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"one": 0, "two": steps}, "one"))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        (tmp_path / newest).mkdir()
        made.save(str(tmp_path / newest / "tokenizer.json"))
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_download",
            lambda _, file, revision, newest=newest: str(tmp_path / (revision or newest) / file),
        )
        runs.train("language_model", tmp_path / "out", *flags, "--steps", steps)
    assert runs.curve(tmp_path / "out", "step") == [1, 2]
