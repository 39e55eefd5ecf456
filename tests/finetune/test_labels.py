"""Which tokens the loss covers, for each kind of row and of chat template."""

import csv
import shutil
from pathlib import Path

import pytest

from everyrank import BadInput
from everyrank.huggingface import encoding
from tests import outside
from tests.finetune import models
from tests.finetune.models import turns, write_rows

EACH = "{% for m in messages %}"
ANSWER = "{% if m.role == 'assistant' %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}"
CHAT = turns("Hi", "Hello", "Hello", "Hi")  # an answer's words are also a question's
OURS = (
    "<|user|>Hi<|end|><|assistant|>[[Hello<|end|>]]<|user|>Hello<|end|><|assistant|>[[Hi<|end|>]]"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # ChatML: a line break follows the end token, and the model does not write it
            EACH
            + "{{ m.role }}: {{ m.content }}<|end|>{{ '\\n' }}"
            + PROMPT
            + "assistant: {% endif %}",
            "user: Hi<|end|>\nassistant: [[Hello<|end|>]]\nuser: Hello<|end|>\n"
            "assistant: [[Hi<|end|>]]",
        ),
        (  # Llama 2: no generation prompt, and a space before the end token
            EACH
            + ANSWER
            + "{{ m.content }} <|end|>{% else %}(I {{ m.content }} I){% endif %}{% endfor %}",
            "(I Hi I)[[Hello <|end|>]](I Hello I)[[Hi <|end|>]]",
        ),
        (  # Qwen3: only the last answer has a block for thinking
            EACH + "<|{{ m.role }}|>{% if loop.last and m.role == 'assistant' %}(think){% endif %}"
            "{{ m.content }}<|end|>" + PROMPT + "<|assistant|>{% endif %}",
            OURS.replace("[[Hi", "[[(think)Hi"),
        ),
        (  # No end token at all, so the last answer gets one
            EACH + "{{ m.role }}: {{ m.content }}. {% endfor %}",
            "user: Hi. assistant: [[Hello]]. user: Hello. assistant: [[Hi<|end|>]]",
        ),
        (None, "Hi\n[[Hello<|end|>]]Hello\n[[Hi<|end|>]]"),
    ],
    ids=["ChatML", "Llama 2", "Qwen3", "no end token", "no template"],
)
def test_every_answer_and_its_end_token_count_and_nothing_else(template, expected, read):
    assert read.one({"messages": CHAT}, template) == [expected]


def test_every_kind_of_row(read, tmp_path):
    shared = [{"from": ("human", "gpt")[i % 2], "value": t["content"]} for i, t in enumerate(CHAT)]
    assert read.one({"conversations": shared}) == [OURS]
    first = OURS[: OURS.index("]]") + 2]
    assert read.one({"prompt": "Hi", "completion": "Hello"}) == [first]
    assert read.one({"prompt": CHAT[:1], "completion": CHAT[1:2]}) == [first]
    assert read.one({"messages": CHAT[:3]}) == [first]
    assert read.one({"text": "Some text"}) == ["S[[ome text<|end|>]]"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [("Question", "Answer"), ("Hi", "Hello"), ("Who?", "Me")]
        csv.writer(file, delimiter=";").writerows(rows)
    assert read(tmp_path / "a.csv")[1][0] == first


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, CHAT[2], CHAT[3] | {"weight": 1}]},
        {"messages": [CHAT[0], CHAT[1] | {"train": False}, *CHAT[2:]]},
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
    ],
    ids=["weight", "train", "prompt"],
)
def test_an_answer_that_is_context_gets_no_loss(row, read):
    assert read.one(row) == [OURS.replace("[[Hello<|end|>]]", "Hello<|end|>")]


def test_an_answer_under_an_unknown_role_does_not_pass_for_context(read):
    with pytest.raises(BadInput, match="line 1 has a turn of 'asistant', an unknown role"):
        read.one({"messages": [CHAT[0], CHAT[1] | {"role": "asistant"}, *CHAT[2:]]})


def test_a_weight_that_is_not_0_or_1_is_refused(read):
    with pytest.raises(BadInput, match=r"line 1 has a turn whose weight is 0\.5"):
        read.one({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]})


def test_a_text_column_that_joins_the_others_does_not_put_a_loss_on_the_prompt(read):
    alpaca = {"instruction": "Hi", "input": "", "output": "Hello", "text": "Hi Hello"}
    assert read.one(alpaca) == [OURS[: OURS.index("]]") + 2]]
    with pytest.raises(BadInput, match=r"--columns prompt=text\+question,completion=answer"):
        read.one({"text": "A story.", "question": "Who?", "answer": "Me"})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Hi"}, "<|system|>[[Hi<|end|>]]"),
        ({"text": "<|system|>Hi<|end|>"}, "<|system|>[[Hi<|end|>]]"),
        ({"text": "<|system|>Hi<|end|>\n"}, "<|system|>[[Hi<|end|>\n]]"),
        (
            {"prompt": "Hi", "completion": "Yes<|end|>"},
            "<|user|>Hi<|end|><|assistant|>[[Yes<|end|>]]",
        ),
        (
            {"prompt": "<|system|><|user|>Hi<|end|><|assistant|>", "completion": "Yes<|end|>"},
            "<|system|><|user|>Hi<|end|><|assistant|>[[Yes<|end|>]]",
        ),
    ],
)
def test_special_tokens_appear_once(row, expected, read):
    assert read.one(row, bos="<|system|>") == [expected]


def test_a_template_that_prints_the_date_prints_the_same_on_any_day(read):
    template = "{{ strftime_now('%d %b %Y') }}" + EACH + ": {{ m.content }}<|end|>{% endfor %}"
    assert read.one({"messages": CHAT[:2]}, template) == [
        "01 Jan 2025: Hi<|end|>: [[Hello<|end|>]]"
    ]


def test_a_long_document_is_split_and_each_token_is_a_target_once(read, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghij")
    data, shown = read(tmp_path / "a.txt", context=4)
    assert shown == ["a[[bcd]]", "d[[efg]]", "g[[hij]]", "j[[<|end|>]]"]
    assert data.summary.facts["too long"] == ["1 document split into parts of --context 4"]


def test_long_examples_are_counted_and_none_loses_all_its_labels_in_silence(read):
    answers = {"Ha": "Yes", "Hi": "x" * 99, "Ho": "No"}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    data, shown = read(rows, context=12)
    assert shown[1] == "<|user|>Hi<|end|><|assistant|>[[xxxxxxx]]"
    assert data.summary.facts["too long"] == ["1 example cut short at --context 12"]
    rows += [{"prompt": "x" * 99, "completion": "Yes"}] * 2
    with pytest.raises(BadInput, match=r"has no answer within --context.*--context 128"):
        read(rows, context=12)
    data, shown = read(rows, context=12, max_skipped=0.5)
    assert len(shown) == 3
    assert "no answer within --context" in data.summary.facts["skipped"][0]


def test_a_context_that_cuts_many_answers_is_refused_with_one_that_fits(read):
    rows = [{"prompt": str(i), "completion": "x" * (90 + 10 * i)} for i in range(10)]
    with pytest.raises(BadInput, match=r"in 10 of the 10 examples.*With --context 192, 10 of them"):
        read(rows, context=64)
    assert all(shown.endswith("<|end|>]]") for shown in read(rows, context=192)[1])


def test_a_huge_answer_is_tokenised_only_as_far_as_it_is_used(read, monkeypatch):
    import transformers

    lengths, call = [], transformers.PreTrainedTokenizerFast.__call__

    def measured(tokenizer, text, **options):
        lengths.append(len(text))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", measured)
    found = read.one({"prompt": "Hi", "completion": "word " * 10**6}, context=12)
    assert found == ["<|user|>Hi<|end|><|assistant|>[[word wo]]"]
    assert max(lengths) < 10**6


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system role') }}", r"refused by the chat template \(No system"),
        (EACH + "{% if m.role != 'system' %}{{ m.content }}{% endif %}{% endfor %}", "drops"),
    ],
    ids=["raises", "drops a turn"],
)
def test_what_a_template_cannot_render_is_refused(template, message, read):
    row = {"messages": [{"role": "system", "content": "Be brief"}, *CHAT]}
    with pytest.raises(BadInput, match=message):
        read([row] * 3, template)


@pytest.mark.parametrize("count", [2, 9, 25, 60])
def test_an_epoch_has_every_example_that_is_not_held_out_once(count, read):
    data, _ = read([{"text": "x" * (n + 1)} for n in range(count)])
    held_out = [example for batch in data.held_out(4) for example in batch]
    epoch = data.batch(1, data.training_size, seed=0)
    assert sorted(len(example.tokens) - 2 for example in epoch + held_out) == list(range(count))


def test_the_cache_is_keyed_by_the_code_that_labels_the_tokens(read, tmp_path, monkeypatch):
    package = shutil.copytree(Path(encoding.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(encoding, "__file__", str(package / "encoding.py"))

    def cache_entries():
        read(rows)
        return len(list(tmp_path.glob("cache/*.json")))

    rows = write_rows(tmp_path / "fixed.jsonl", [{"messages": CHAT}, {"text": "Held out."}])
    assert [cache_entries(), cache_entries()] == [1, 1]
    (package / "answers.py").write_text("# edited")
    assert cache_entries() == 2


def questions(examples):
    return [bytes(e.tokens[~e.labelled].astype("uint8")) for e in examples]


def test_no_question_is_on_both_sides(read):
    rows = [{"prompt": f"Q{i // 5}", "completion": f"A{i}"} for i in range(100)]
    data, _ = read(rows)
    held_out, trained = next(data.held_out(100)), data.batch(1, data.training_size, seed=0)
    assert (len(held_out), len(trained)) == (10, 90)
    assert not {*questions(held_out)} & {*questions(trained)}


def test_a_question_of_the_held_out_file_is_not_trained_on(read, tmp_path):
    held_out = write_rows(tmp_path / "val.jsonl", [{"prompt": "q3 ", "completion": "Other"}])
    rows = [{"prompt": f"Q{i}", "completion": "A"} for i in range(10)]
    data, _ = read(rows, val_data=held_out)
    assert data.training_size == 9
    assert data.summary.facts["skipped"] == ["1 example with a held-out question"]


def test_one_instruction_for_all_rows_is_not_one_question(read):
    rows = [{"prompt": "Write a poem", "completion": f"Poem {i}"} for i in range(30)]
    assert read(rows)[0].training_size == 27
    with pytest.raises(BadInput, match="none is left to train on"):
        read(rows[:1] * 30)


@pytest.mark.full
def test_smollm2s_own_template_on_gsm8k_as_published(read):
    data, shown = read(outside.data("gsm8k/test.jsonl"), model=models.SMOLLM2)
    assert data.count == 1319
    assert "farmers' market?<|im_end|>\n<|im_start|>assistant\n[[Janet sells" in shown[0]
    assert shown[0].endswith("#### 18<|im_end|>]]")
