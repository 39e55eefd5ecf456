"""Which image has which class, from folders and from tables."""

import pytest

from everyrank import BadInput
from everyrank.data import labels, rows
from tests.data.saving import picture, save

PETS = {f"{n:03}": ("cat", "dog")[n % 2] for n in range(8)}


@pytest.fixture
def kaggle(tmp_path):
    """``test/`` has the same ids as ``train/``, and a sample with made-up labels."""
    for name in PETS:
        picture(tmp_path / f"train/{name}.jpg")
        picture(tmp_path / f"test/{name}.jpg")
    save(tmp_path / "sample_submission.csv", [{"id": name, "label": "cat"} for name in PETS])
    return tmp_path


def labelled(found, root):
    return {
        path.relative_to(root).as_posix(): name
        for split in (found.train, found.held_out)
        for name, paths in split.items()
        for path in paths
    }


def table(header="id,label", row="{0},{1}"):
    return "".join(f"{line}\n" for line in [header, *(row.format(*p) for p in PETS.items())])


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table("image_id,breed", "{0}.jpg,{1}"),
        table("Label;File Name", "{1};train\\{0}.JPG"),
        table().replace("\n00", "\n"),  # as a spreadsheet saves ids
        table(row="{0}.0,{1}"),
        table().replace("007,dog", "007, Dog. "),
        "\ufeffMy pets\n\n" + table().replace("\n", "\r\n") + ",\nTotal,8\n",
    ],
)
def test_a_table_labels_the_training_images_alone(content, kaggle):
    (kaggle / "train.csv").write_bytes(content.encode())
    found = labels.find(kaggle)
    assert labelled(found, kaggle) == {f"train/{n}.jpg": pet for n, pet in PETS.items()}
    assert "8 images in test" in found.summary.facts["unused"]


@pytest.mark.parametrize("folder", ["train", "pets", "."])
def test_a_table_beside_one_folder_of_images(folder, tmp_path):
    for name in PETS:
        picture(tmp_path / folder / f"{name}.jpg")
    (tmp_path / "labels.csv").write_text(table())
    assert list(labels.find(tmp_path).train) == ["cat", "dog"]


def test_hugging_faces_metadata_in_each_split(tmp_path):
    for split, names in (("train", list(PETS)[:6]), ("validation", ["006"])):
        for name in names:
            picture(tmp_path / f"{split}/{name}.png")
        lines = [{"file_name": f"{name}.png", "label": PETS[name]} for name in names]
        save(tmp_path / split / "metadata.csv", lines)
    found = labels.find(tmp_path)
    assert [len(paths) for paths in found.train.values()] == [3, 3]
    assert found.held_out == {"cat": [tmp_path / "validation/006.png"], "dog": []}
    assert "none of dog" in found.summary.facts["held out"][1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table() + "000,dog\n", "is 'cat' in train.csv, line 2 and 'dog' in train.csv, line 10"),
        (table() + "100,dog\n101,cat\n", "line 10, names no image that is there"),
        (table("id,class,target", "{0},{1},1"), "--columns label=class or --columns label=target"),
        (table("id,cat,dog", "{0},0,1"), "has no column for the label"),
        (table("id,weight", "{0},1.{0}5"), "are measurements"),
    ],
)
def test_a_doubtful_table_is_refused(content, message, kaggle):
    (kaggle / "train.csv").write_text(content)
    with pytest.raises(BadInput, match=message):
        labels.find(kaggle)


def test_the_flags_name_a_table_elsewhere_and_its_columns(kaggle, tmp_path_factory):
    path = tmp_path_factory.mktemp("elsewhere") / "pets.csv"
    path.write_text(table("pic,class,kind", "{0},pet,{1}"))
    options = rows.Options(columns="image=pic,label=kind")
    found = labels.find(kaggle, options=options, labels=str(path))
    assert labelled(found, kaggle) == {f"train/{n}.jpg": pet for n, pet in PETS.items()}


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test"),
        ("train_images", "test_images"),
        ("dogs_train", "dogs_test"),
        ("images", "masks"),
        ("images_001", "images_002"),
    ],
)
def test_a_folder_without_labels_is_no_class_unless_the_flag_says_so(folders, tmp_path):
    for folder in folders:
        for n in range(3):
            picture(tmp_path / folder / f"{n}.png")
    with pytest.raises(BadInput, match="have no labels"):
        labels.find(tmp_path)
    assert set(labels.find(tmp_path, labels="folders").train) == set(folders)


def test_unlabelled_images_beside_the_classes_are_left_unused(tmp_path):
    for folder in ("cat", "dog", "unlabeled"):
        for n in range(3):
            picture(tmp_path / folder / f"{n}.png")
    found = labels.find(tmp_path)
    assert list(found.train) == ["cat", "dog"]
    assert found.summary.facts["unused"] == ["3 images in unlabeled"]


def test_a_link_back_to_the_data_does_not_put_every_image_in_one_class(tmp_path):
    for name in ("cat/0", "cat/deeper/1", "dog/0", "dog/1"):
        picture(tmp_path / f"{name}.png")
    (tmp_path / "cat/all").symlink_to(tmp_path)
    found = labels.find(tmp_path)
    assert found.train == {"cat": [tmp_path / "cat/0.png"], "dog": [tmp_path / "dog/0.png"]}
    assert found.held_out["cat"] == [tmp_path / "cat/deeper/1.png"]


def test_folders_and_a_table_that_disagree_are_refused(tmp_path):
    for name in PETS:
        picture(tmp_path / ("indoor" if name < "004" else "outdoor") / f"{name}.png")
    (tmp_path / "labels.csv").write_text(table())
    with pytest.raises(BadInput, match=r"--labels .*labels.csv or --labels folders"):
        labels.find(tmp_path)


def test_val_data_takes_the_classes_of_the_training_set(tmp_path):
    for folder in ("set/cat", "set/dog", "set/fox", "mine/Dog", "mine/fox"):
        picture(tmp_path / folder / "0.png")
    found = labels.find(tmp_path / "set", options=rows.Options(val_data=tmp_path / "mine"))
    assert {name: len(ps) for name, ps in found.held_out.items()} == {"cat": 0, "dog": 1, "fox": 1}
    assert [len(paths) for paths in found.train.values()] == [1, 1, 1]
