import csv
import random
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from everyrank import BadInput, catalog
from everyrank.models import ConvNet
from tests import harness, processes
from tests.data.saving import picture, save
from tests.harness import Break, Lesson
from tests.trainers import runs

NAME = "image_classifier"
MATCH = "the first steps match one process"
FULL = pytest.mark.full
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "4", "--augment"),
    breaks=(
        Break(
            "no DDP",
            "train_step(config, step, ddp,",
            "train_step(config, step, model,",
            (MATCH,),
        ),
        Break(
            "the same crops on every rank",
            "draws[rank::world_size]",
            "draws[: len(labels)]",
            (MATCH,),
        ),
        Break(
            "predictions not reduced",
            "    dist.all_reduce(predicted, dist.ReduceOp.MAX)\n",
            "",
            ("each held-out image counts once",),
        ),
        Break(
            "export not loaded",
            '    model.load_state_dict(load_file(out / "model.safetensors"))\n',
            "",
            ("the export scores the same alone",),
            file="predict.py",
        ),
        Break("no learning rate", "lr=6e-3", "lr=0.0", ("held-out accuracy",), (), "settings.py"),
    ),
)
CLASSES = {"=roses $5 $6": "red", "bleuet d'été": "blue", "fern, <b>": "green"}
FORMS = [("RGB", "JPG"), ("RGBA", "png"), ("P", "GIF"), ("CMYK", "jpeg"), ("RGB", "webp")]


def photo(colour, chance):
    image = Image.new("RGB", (chance.randint(40, 90), chance.randint(40, 90)), "white")
    x, y = image.width / 2 + chance.randint(-5, 5), image.height / 2
    ImageDraw.Draw(image).ellipse([x - 15, y - 15, x + 15, y + 15], colour)
    return image


@pytest.fixture
def album(tmp_path):
    """Twelve photos of each class, kept as people keep them."""
    chance = random.Random(0)
    for name, colour in CLASSES.items():
        folder = tmp_path / "my photos" / name
        (folder / "2024").mkdir(parents=True)
        for i in range(12):
            mode, suffix = FORMS[i % len(FORMS)]
            photo(colour, chance).convert(mode).save(
                folder / ("2024" * (i % 2)) / f"n° {i}.{suffix}"
            )
        for stray in (".DS_Store", "._n° 0.JPG", "Thumbs.db", "notes.txt"):
            (folder / stray).write_text("not a photo")
    (tmp_path / "my photos/.thumbnails").mkdir()
    return tmp_path / "my photos"


def test_from_a_folder_of_photos_to_predictions(album, tmp_path):
    out, new = tmp_path / "out", tmp_path / "new"
    harness.run(NAME, out, "--data", album, "--steps", 30, "--nproc", 4, "--batch", 24)
    metrics = harness.record(out)["metrics"]
    assert (metrics["val_samples"], metrics["val_accuracy"]) == (6, 1)  # not padded to 8
    ConvNet(3, channels=3).load_state_dict(runs.weights(out), strict=True)
    with (out / "confusion.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1] == ["'=roses $5 $6", "2", "0", "0"]

    new.mkdir()
    for i, colour in enumerate(CLASSES.values()):
        photo(colour, random.Random(i)).save(new / f"{i}.PNG")
    script, table = catalog.find(NAME).folder / "predict.py", tmp_path / "predictions.csv"
    status, output = processes.python(script, out, new, "--csv", table)
    assert status == 0, output
    with table.open(encoding="utf-8", newline="") as file:
        found = {row["id"]: row["class"] for row in csv.DictReader(file)}
    assert found == {"0": "'=roses $5 $6", "1": "bleuet d'été", "2": "fern, <b>"}


def test_printed_predictions_hold_no_formula_and_no_control_character(capsys):
    rows = [(Path("=3+3.png"), "@sum\x1b[2J", 0.5), (Path("9.41\u202fAM\udcff.png"), "-1", 1.0)]
    harness.sibling(NAME, "predict").print_csv(rows)
    assert capsys.readouterr().out.splitlines() == [
        r"'=3+3.png,'@sum\x1b[2J,0.5",
        "9.41\u202fAM\\udcff.png,-1,1.0",
    ]


def test_predictions_replace_only_their_own_unedited_file(tmp_path):
    write_csv, file = harness.sibling(NAME, "predict").write_csv, tmp_path / "a.csv"
    for name in ("cat", "dog"):
        write_csv(file, [(Path("1.png"), name, 0.5)])
    file.write_bytes(corrected := file.read_bytes().replace(b"dog", b"fox"))
    with pytest.raises(BadInput, match=r"a\.csv exists"):
        write_csv(file, [])
    assert file.read_bytes() == corrected


def test_a_class_with_a_control_character_leaves_the_figure_readable(tmp_path):
    labels = torch.tensor([0, 1])
    figure = harness.sibling(NAME, "report").confusion(labels, labels, ["a\x1b[2J", "b"])
    figure.savefig(tmp_path / "a.svg")
    assert b"\x1b" not in (tmp_path / "a.svg").read_bytes()


def test_a_prediction_uses_the_pixel_scale_of_the_training_set(tmp_path):
    """Only their brightness tells these 12-bit images apart, so one alone has no scale."""
    rows = [{"id": n, "label": ("dim", "bright")[n % 2]} for n in range(24)]
    save(tmp_path / "set/train.csv", rows)
    for n in range(24):
        values = np.random.default_rng(n).integers(0, 500, (28, 28)) + 3500 * (n % 2)
        picture(tmp_path / f"set/train/{n}.tif", values.astype(np.uint16))
    out = tmp_path / "out"
    harness.run(NAME, out, "--data", tmp_path / "set", "--steps", 20, "--batch", 8, "--width", 4)
    predict = harness.sibling(NAME, "predict").predict
    for row in rows[:2]:
        path = tmp_path / f"set/train/{row['id']}.tif"
        assert next(predict(out, [path], torch.device("cpu")))[1] == row["label"]


def test_fewer_held_out_images_than_ranks(album, tmp_path):
    for folder in album.iterdir():
        for path in sorted(folder.glob("2024/*")):
            path.unlink()
    runs.train(NAME, tmp_path / "out", "--data", album, "--steps", 2, "--nproc", 4)
    assert harness.record(tmp_path / "out")["metrics"]["val_samples"] == 3


def test_every_form_of_a_photo_gives_the_same_pixels(tmp_path):
    upright = Image.new("RGB", (64, 48), "white")
    upright.paste("black", (0, 0, 32, 24))
    for mode, suffix in [*FORMS, ("L", "jpg"), ("1", "bmp"), ("LA", "png")]:
        upright.convert(mode).save(tmp_path / f"{mode}.{suffix}", quality=100)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    upright.rotate(90, expand=True).save(tmp_path / "sideways.jpg", exif=exif, quality=100)
    clear = Image.new("RGBA", upright.size, (0, 0, 0, 0))
    clear.paste("black", (0, 0, 32, 24))
    clear.save(tmp_path / "clear.png")
    Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 240 + 999).save(
        tmp_path / "16.png"
    )

    photos, paths = harness.sibling(NAME, "photos"), sorted(tmp_path.iterdir())
    expected = np.frombuffer(photos.fitted(upright, 16, 3), np.uint8).astype(int)
    for path, pixels in zip(paths, photos.decode(paths, 16, 3), strict=True):
        assert np.abs(np.frombuffer(pixels, np.uint8) - expected).max() < 16, path.name


def refusal(tmp_path, *flags):
    with pytest.raises(BadInput) as caught:
        harness.run(NAME, tmp_path / "out", *flags)
    assert not (tmp_path / "out/logs").exists()
    return str(caught.value)


def test_unreadable_images_are_all_named_before_training(album, tmp_path):
    cut = album / "bleuet d'été/n° 0.JPG"
    cut.write_bytes(cut.read_bytes()[:700])
    (album / "fern, <b>/IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    first, second = refusal(tmp_path, "--data", album).splitlines()
    assert "n° 0.JPG is not a readable image" in first
    assert "IMG_1.HEIC is not a readable image" in second


def test_an_empty_class_and_one_that_is_only_held_out_are_named(album, tmp_path):
    (album / "moss").mkdir()
    assert "'moss'" in refusal(tmp_path, "--data", album)
    (album / "moss").rmdir()
    (tmp_path / "split/Val").mkdir(parents=True)
    (tmp_path / "split/train").symlink_to(album)
    for name, known in zip(("moss", "fern, <b>"), CLASSES, strict=False):
        (tmp_path / "split/Val" / name).symlink_to(album / known)
    assert "no training image has them: ['moss']" in refusal(tmp_path, "--data", tmp_path / "split")


def test_too_many_files_are_refused(album, monkeypatch):
    photos = harness.sibling(NAME, "photos")
    monkeypatch.setattr(photos, "MAX_FILES", 35)
    with pytest.raises(BadInput, match="limit of 35 files"):
        photos.prepare(photos.settings.DEMO, album)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "resnet17"), "resnet18"),
        (("--model", "timm/resnet18.best"), "These are: resnet18.a1_in1k"),
        (("--model", "alexnet"), "cannot take --size 28"),
        (("--model", "resnet18", "--weights", "best"), "one of IMAGENET1K_V1, DEFAULT"),
        (("--weights", "missing.safetensors"), "cannot read --weights"),
        (("--nproc", 5), "must be a multiple"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, tmp_path):
    assert message in refusal(tmp_path, *flags)


def test_pretrained_weights_are_kept_under_a_new_last_layer(album, tmp_path):
    from torchvision.models import shufflenet_v2_x0_5

    pretrained = shufflenet_v2_x0_5().state_dict()
    save_file({f"module.{name}": t for name, t in pretrained.items()}, tmp_path / "w.safetensors")
    flags = ("--preset", "finetune", "--data", album, "--weights", tmp_path / "w.safetensors")
    flags += ("--size", 32, "--batch", 8, "--steps", 2, "--lr", 0)
    assert "do not fit resnet18" in refusal(tmp_path, *flags)
    harness.run(NAME, tmp_path / "out", *flags, "--model", "shufflenet_v2_x0_5")
    model = shufflenet_v2_x0_5(num_classes=3)
    model.load_state_dict(runs.weights(tmp_path / "out"), strict=True)
    assert torch.equal(model.conv5[0].weight, pretrained["conv5.0.weight"])


def test_named_weights_come_through_torchvisions_own_cache(tmp_path, monkeypatch):
    from torchvision.models import ResNet18_Weights, resnet18

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    published = resnet18().state_dict()
    torch.save(
        published, tmp_path / "hub/checkpoints" / ResNet18_Weights.DEFAULT.url.split("/")[-1]
    )
    network = harness.sibling(NAME, "network")
    kept = network.starting_weights(
        network.ModelConfig("resnet18", ("a", "b"), 32, 3, 0, False, True), "default"
    )
    assert torch.equal(kept["layer4.1.conv2.weight"], published["layer4.1.conv2.weight"])
    assert "fc.weight" not in kept


def test_a_timm_model_gets_its_own_normalisation():
    settings = harness.sibling(NAME, "settings")
    config = settings.parse(["--model", "timm/vit_tiny_patch16_224.augreg_in21k"])
    assert (config.preset, config.weights) == ("finetune", "DEFAULT")
    black_and_white = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 1, 1, 3)
    seen = settings.network.as_input(black_and_white, settings.model_config(config, ("a", "b"), 3))
    assert seen.flatten().tolist() == [-1, -1, -1, 1, 1, 1]


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_fine_tuning_a_published_resnet(library, album, tmp_path):
    from huggingface_hub import hf_hub_download

    name, out = "timm/resnet18.a1_in1k", tmp_path / "out"
    weights = hf_hub_download(name, "model.safetensors")
    flags = ("--model", name) if library == "timm" else ("--preset=finetune", "--weights", weights)
    flags += ("--size", 64, "--batch", 16, "--lr", 1e-3, "--steps", 40, "--prove")
    harness.run(NAME, out, "--data", album, *flags)
    assert harness.record(out)["metrics"]["val_accuracy"] == 1
    first = (found["conv1.weight"].flatten() for found in (runs.weights(out), load_file(weights)))
    assert torch.cosine_similarity(*first, dim=0) > 0.99


@FULL
@pytest.mark.rotates(2)
@pytest.mark.parametrize(
    "flags",
    [
        ("--model", "vit_b_32", "--size", 32, "--optimizer", "adamw"),
        ("--model", "googlenet", "--size", 64),
        ("--model", "mobilenet_v3_small", "--size", 32, "--precision", "bf16"),
        ("--model", "timm/vit_tiny_patch16_224", "--weights", "none", "--size", 32),
        ("--compile",),
    ],
    ids=str,
)
def test_other_models_train_and_export(flags, album, tmp_path):
    runs.train(NAME, tmp_path / "out", "--data", album, "--steps", 2, "--prove", *flags)
    assert harness.record(tmp_path / "out")["status"] == "passed"


def test_the_report_of_many_classes_grows_with_the_images(tmp_path):
    report, classes = harness.sibling(NAME, "report"), [f"class {i}" for i in range(200_000)]
    labels, predicted = torch.tensor([7, 7, 199_999]), torch.tensor([7, 7, 3])
    report.write_confusion(Namespace(out=tmp_path), labels, predicted, classes)
    assert (tmp_path / "confusion.csv").read_text().splitlines() == [
        "true class,predicted class,images",
        "class 7,class 7,2",
        "class 199999,class 3,1",
    ]
    (axes,) = report.confusion(labels, predicted, classes).axes
    assert {"class 3", "class 199999"} < {label.get_text() for label in axes.get_xticklabels()}


def test_dropout_differs_between_ranks_and_steps(tmp_path):
    line = "        steps.finish(loss, grad_norm=norm, **scores)\n"
    draws = Break("", line, f"        print('drew', torch.rand(1).item())\n{line}", ())
    harness.run(NAME, tmp_path, *runs.flags_for(NAME, "--steps", 2), broken=draws)
    lines = [line for log in tmp_path.glob("logs/*") for line in log.read_text().splitlines()]
    assert len({line for line in lines if line.startswith("drew")}) == 4


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_accuracy_holds_on_ten_seeds(seed, tmp_path):
    harness.run(NAME, tmp_path, "--seed", seed)
    assert "held-out accuracy" in [check["name"] for check in harness.record(tmp_path)["checks"]]
