"""Files, directories and Hugging Face datasets resolve to the expected splits."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.sources import SourceCollection
from winsum.data_tools.settings import DataSettings, PairSettings
from winsum.errors import InputError


def create_builder(data, **flags):
    return CorpusBuilder(DataSettings(data=str(data), **flags))


def find_splits(data, **flags):
    return create_builder(data, **flags).sources


def open_pairs(path, **flags):
    return find_splits(path, **flags)["all"]


def write_files(directory, names):
    """Writes one row per file. Its text is the file's relative path."""
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"text": [name], "summary": ["s"]}), path)
        else:
            path.write_text(f"text,summary\n{name},s\n" if path.suffix.lower() == ".csv" else f"{name}\n")
    return str(directory)


def read_texts(splits):
    return {split: [text for chunk, _ in source.iter_chunks() for text in chunk] for split, source in splits.items()}


def test_single_file_is_unsplit(tmp_path):
    write_files(tmp_path, ["train.csv"])
    splits = find_splits(str(tmp_path / "train.csv"))
    assert read_texts(splits) == read_texts(splits) == {"all": ["train.csv"]}


@pytest.mark.parametrize(
    ("expected", "other_names"),
    [
        ({"train": ["Train.CSV"], "validation": ["DEV.csv"], "test": ["my_test.csv"]}, ["latest.csv", "._Train.csv"]),
        ({"train": ["train.csv"]}, ["train.py", "train-notes.txt", "old/train.csv"]),
        ({"train": ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"]}, ["README.md"]),
        ({"train": ["train/part-0.parquet"], "validation": ["valid/part-0.parquet"]}, []),
        ({"train": ["train.src"], "validation": ["val.src"]}, ["train.tgt", "val.tgt"]),
        ({"train": ["src-train.txt"], "test": ["src-test.txt"]}, ["tgt-train.txt", "tgt-test.txt"]),
        ({"train": ["train_1.csv", "train_2.csv"]}, []),
        ({"train": ["train.source"]}, ["train.target"]),
    ],
)
def test_directory_resolves_to_splits(tmp_path, expected, other_names):
    assert (
        read_texts(
            find_splits(write_files(tmp_path, [*other_names, *(name for names in expected.values() for name in names)]))
        )
        == expected
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test.csv"], "no train file"),
        (["train.csv", "train.parquet"], "each could be the train split"),
        (["train_v1.csv", "train_v2.csv"], "each could be the train split"),
        (["train_2023.csv", "train_2024.csv"], "each could be the train split"),
        (["fold0/train.csv", "fold1/train.csv"], "each could be the train split"),
        (["train-00000-of-00003.csv", "train-00002-of-00003.csv"], "has 2 files, not 3"),
        (["texts/a.txt", "texts/a.md", "summaries/a.txt"], "have the same stem"),
        (["train.src"], "parallel file train.tgt is missing"),
        (["train.csv", "test.txt"], "test.txt: no text column"),
    ],
)
def test_invalid_directory_is_rejected_on_open(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_splits(write_files(tmp_path, names))


@pytest.mark.parametrize("file_name", ["Train.SRC", "Train.TGT"])
def test_either_parallel_file_resolves_the_pair(tmp_path, file_name):
    (tmp_path / "Train.SRC").write_bytes(b"a\r\n\r\nc\r\n\r\n")
    (tmp_path / "Train.TGT").write_bytes(b"x\ny\n\n")
    assert list(open_pairs(tmp_path / file_name).iter_chunks()) == [(["a", "", "c"], [["x"], ["y"], []])]


def test_parallel_files_of_unequal_length_are_rejected(tmp_path):
    (tmp_path / "a.src").write_text("a\n")
    (tmp_path / "a.tgt").write_text("x\ny\n")
    with pytest.raises(InputError, match=r"a\.tgt, line 2: .*a\.src has ended"):
        list(open_pairs(tmp_path / "a.src").iter_chunks())


def test_fingerprint_depends_on_content_and_parsing(tmp_path):
    def compute_csv_fingerprint(name, row, **flags):
        (tmp_path / name).write_text(f"text,summary,title\n{row}\n")
        return open_pairs(tmp_path / name, **flags).compute_fingerprint()

    baseline = compute_csv_fingerprint("a.csv", "a,b,c")
    assert compute_csv_fingerprint("b.csv", "a,b,c") == baseline
    assert compute_csv_fingerprint("a.csv", "a,x,c") != baseline
    assert compute_csv_fingerprint("a.csv", "a,b,c", summary_column="title") != baseline
    assert compute_csv_fingerprint("a.csv", "a,b,c", text_column="TEXT", header_row=1, quoting="csv") == baseline
    for flags in ({"encoding": "cp1252"}, {"quoting": "none"}, {"join_lists": True}):
        assert compute_csv_fingerprint("a.csv", "a,b,c", **flags) != baseline
    assert compute_csv_fingerprint("a.csv", "text,summary,title", header_row=2) != compute_csv_fingerprint(
        "a.csv", "text,summary,title"
    )


def test_fingerprint_covers_both_parallel_files(tmp_path):
    write_files(tmp_path, ["a.src", "a.tgt"])
    baseline = open_pairs(tmp_path / "a.src").compute_fingerprint()
    (tmp_path / "a.tgt").write_text("other\n")
    assert open_pairs(tmp_path / "a.src").compute_fingerprint() != baseline


@pytest.mark.parametrize("data", ["reviews", "dat/Reviews.csv", "here/reviews", "./a/b", "a/b/c", "/no/such", ""])
def test_missing_path_is_not_looked_up_on_hub(tmp_path, monkeypatch, data):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"no such file or directory|no train file"):
        find_splits(data)


def test_saved_dataset_is_read(tmp_path):
    import datasets

    split = datasets.Dataset.from_dict({"article": ["a", None], "highlights": [["x", "y"], []]})
    datasets.DatasetDict(train=split, dev=split.select([1]), extra=split).save_to_disk(tmp_path / "splits")
    split.save_to_disk(tmp_path / "one")
    splits = find_splits(str(tmp_path / "splits"))
    assert read_texts(splits) == {"train": ["a", ""], "validation": [""]}
    assert list(splits["train"].iter_chunks()) == [(["a", ""], [["x", "y"], []])]
    assert find_splits(str(tmp_path / "one"))["all"].compute_fingerprint() == splits["train"].compute_fingerprint()
    assert splits["validation"].compute_fingerprint() != splits["train"].compute_fingerprint()
    assert "'extra'" in create_builder(tmp_path / "splits").describe_sources().split("Ignored")[1]
    assert "test" in find_splits(tmp_path / "splits", test_data=str(tmp_path / "splits/extra"))


def test_unrecognized_hub_split_is_reported_and_selectable(monkeypatch):
    import datasets

    names = ["train", "eval", "test_in_domain"]
    datasets_by_split = {name: datasets.Dataset.from_dict({"text": [name], "summary": ["s"]}) for name in names}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, split: datasets_by_split[split] if split else datasets_by_split
    )
    assert "Ignored in owner/name: 'eval', 'test_in_domain'" in create_builder("owner/name").describe_sources()
    assert read_texts(find_splits("owner/name", test_data="owner/name#test_in_domain"))["test"] == ["test_in_domain"]


def test_description_lists_used_and_ignored_files(tmp_path):
    builder = create_builder(write_files(tmp_path, ["train.csv", "test.csv", "eval.csv"]))
    assert builder.columns == ("text", "summary")
    assert builder.describe_sources().replace(f"{tmp_path}", "F").splitlines() == [
        "Reading train from F/train.csv: text from 'text', summary from 'summary'",
        "Reading test from F/test.csv: text from 'text', summary from 'summary'",
        "Ignored in F: 'eval.csv'",
        "Holding out validation rows from the training data; override with --validation-data",
    ]


@pytest.mark.parametrize("data", ["", "train.csv"])
def test_validation_and_test_data_override_splits(tmp_path, data):
    write_files(tmp_path, ["train.csv", "test.csv", "eval.csv", "new.csv"])
    splits = find_splits(tmp_path / data, validation_data=f"{tmp_path}/eval.csv", test_data=f"{tmp_path}/new.csv")
    assert list(read_texts(splits).values()) == [["train.csv"], ["eval.csv"], ["new.csv"]]
    assert list(splits)[1:] == ["validation", "test"]


def test_test_split_does_not_require_train_split(tmp_path):
    sources = SourceCollection(PairSettings())
    sources.add_splits(write_files(tmp_path, ["test.csv"]), "test")
    assert read_texts(sources.splits) == {"test": ["test.csv"]}


def test_paired_directories_are_joined_by_file_stem(tmp_path):
    names = [
        "Articles/sport/1.txt",
        "Articles/test.txt",
        "Articles/z.txt",
        "Summaries/sport/1.sum",
        "Summaries/test.txt",
    ]
    builder = create_builder(write_files(tmp_path, [*names, "Articles/.DS_Store"]))
    assert list(builder.sources["all"].iter_chunks()) == [(names[:3], [[names[3]], [names[4]], []])]
    assert builder.columns == (None, None) and "1 without a matching file name: 'z'" in builder.describe_sources()
    (tmp_path / names[3]).write_text("changed")
    assert create_builder(tmp_path).key != builder.key


def test_paired_directories_support_custom_names_and_splits(tmp_path):
    write_files(tmp_path, [f"{split}/{side}/1.txt" for split in ("train", "test") for side in ("long", "short")])
    splits = find_splits(tmp_path, text_column="long", summary_column="short")
    assert read_texts(splits) == {"train": ["train/long/1.txt"], "test": ["test/long/1.txt"]}
