"""Column inference selects the expected columns, or its error names the candidates and the flag to pass."""

import json

import pytest

from winsum.data_tools.corpus.sources import SourceCollection
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.settings import PairSettings
from winsum.errors import InputError

CELL_FACTORIES = {
    "long": lambda index: f"Boat {index} left the harbour at dawn and came back full.",
    "other": lambda index: f"The crew of number {index} mended their nets all afternoon.",
    "short": lambda index: f"Boat {index} is back",
    "name": lambda index: f"Log of day {index}",
    "label": lambda index: ["Coast Radio", "The Tide", "AP"][index % 3],
    "same": lambda index: "Write a short heading for the report that follows.",
    "link": lambda index: f"example.org/{index}",
    "number": lambda index: index % 2,
    "sparse": lambda index: "" if index % 9 else f"A note on boat {index}.",
    "object": lambda index: {"id": index},
    "prompt": lambda index: f"Sum up: {CELL_FACTORIES['long'](index)} Answer: {CELL_FACTORIES['short'](index)}",
}


def resolve_columns(column_types, row_count=30, **options):
    """`column_types` is "name=type ...", where each type is a key of `CELL_FACTORIES`."""
    column_types = dict(column.split("=") for column in column_types.split())
    sample_rows = [
        {name: CELL_FACTORIES[column_type](index) for name, column_type in column_types.items()}
        for index in range(row_count)
    ]
    return " ".join(ColumnSpec(**options).resolve_columns(list(column_types), "file", sample_rows))


@pytest.mark.parametrize(
    ("column_types", "expected"),
    [
        ("Id=number Summary=short Text=long", "Text Summary"),
        ("reviewerName=name reviewText=long summary=short", "reviewText summary"),
        ("product_title=name review_headline=short review_body=long", "review_body review_headline"),
        ("source=label headline=short story=long", "story headline"),
        ("source=link title=short content=long", "content title"),
        ("source=object title=short content=long", "content title"),
        ("title=short text=long subject=label", "text title"),
        ("title=short abstract=long", "abstract title"),
        ("article=long abstract=short", "article abstract"),
        ("article=long highlights=short title=name", "article highlights"),
        ("headlines=short text=long", "text headlines"),
        ("dialogue=long summary1=short summary_2=name topic1=label", "dialogue summary1 summary_2"),
        ("text=long summary=short summary2=name", "text summary summary2"),
        ("text=long summary=sparse id=number", "text summary"),
    ],
)
def test_conventional_column_names_are_inferred(column_types, expected):
    assert resolve_columns(column_types) == expected


@pytest.mark.parametrize(
    ("column_types", "message"),
    [
        ("source=long target=short title=name", "'title', 'target'; choose with --summary-column"),
        ("headline=short title=name text=long", "'title', 'headline'; choose with --summary-column"),
        ("text=long description=other summary=short", "'text', 'description'; choose with --text-column"),
        ("source=label headline=short report=long", "'source' contains labels.*'report'; choose with --text-column"),
        ("source=name headline=short report=long", "'source' contains labels.*'report'"),
        ("source=link headline=short", "'source' contains labels"),
        ("description=same remark=long summary=short", "'description' contains labels.*'remark'"),
        ("text=long target=number", "'target' contains labels.*--summary-column"),
        ("text=long subject=label", "'subject' contains labels"),
        ("abstract=sparse headline=short snippet=long", "'abstract' is empty in 26 of the first 30.*'snippet'"),
        ("text=sparse summary=short snippet=long", "'text' is empty.*'snippet'"),
        ("instruction=same input=long output=short text=prompt", "'text' contains the summary.*'input'"),
        ("question=long output=short text=prompt", "'text' contains the summary.*'question'"),
    ],
)
def test_ambiguous_or_implausible_column_is_rejected(column_types, message):
    with pytest.raises(InputError, match=message):
        resolve_columns(column_types)


def test_label_column_is_detected_in_small_sample():
    with pytest.raises(InputError, match="'report'"):
        resolve_columns("source=link headline=short report=long", row_count=2)


def test_explicit_column_names_take_precedence():
    column_types = "text=long 正文=label My-Title=number summary=short summary2=name"
    assert resolve_columns(column_types, text="正文", summary="my_title") == "正文 My-Title"
    assert resolve_columns(column_types, summary="summary") == "text summary"
    assert resolve_columns("text=long gist1=short gist2=name", summary="gist") == "text gist1 gist2"
    with pytest.raises(InputError, match=r"no column named 'nope'.*--summary-column"):
        resolve_columns(column_types, summary="nope")
    with pytest.raises(InputError, match="both name"):
        resolve_columns(column_types, text="text", summary="TEXT")


def test_model_columns_are_preferred():
    column_types = "description=other remark=long summary=name gist=short"
    preferred = ("remark", "gist")
    assert resolve_columns(column_types, preferred=preferred) == "remark gist"
    assert resolve_columns(column_types, preferred=preferred, needs_summary=False) == "remark"
    assert resolve_columns(column_types, preferred=preferred, text="description") == "description gist"
    assert resolve_columns("text=long summary=short", preferred=preferred) == "text summary"
    assert (
        resolve_columns("text=long summary1=short summary2=name", preferred=("text", "summary1"))
        == "text summary1 summary2"
    )
    with pytest.raises(InputError, match="'source' contains labels"):
        resolve_columns("source=label story=long title=short", preferred=("source", "title"))


def read_pairs(tmp_path, records, **flags):
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    sources = SourceCollection(PairSettings(**flags))
    sources.add_splits(str(path), "train")
    return list(zip(*next(sources.splits["all"].iter_chunks()), strict=True)), sources.describe_sources()


def create_chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": create_chat(("system", "Be brief."), ("user", "A long day."), ("assistant", "Tired"))},
        {"messages": create_chat(("user", [{"type": "text", "text": "A long day."}]), ("assistant", "Tired"))},
        {"conversations": [{"from": "human", "value": "A long day."}, {"from": "gpt", "value": "Tired"}]},
        {"prompt": create_chat(("user", "A long day.")), "completion": create_chat(("assistant", "Tired"))},
    ],
)
def test_chat_yields_text_and_summary(tmp_path, record):
    pairs, description = read_pairs(tmp_path, [record])
    assert pairs == [("A long day.", ["Tired"])] and "the user's turn" in description


def test_multi_turn_chat_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"row 1: .*2 turns of the"):
        read_pairs(tmp_path, [{"messages": create_chat(("user", "a"), ("assistant", "b")) * 2}] * 30)


def test_numbered_reference_columns_are_all_read(tmp_path):
    records = [{"text": "a", "summary1": "b", "summary2": "c"}, {"text": "d", "summary1": None, "summary2": "e"}]
    assert read_pairs(tmp_path, records)[0] == [("a", ["b", "c"]), ("d", ["e"])]


def test_join_lists_controls_list_cells(tmp_path):
    records = [{"src": [["it", "rained"], ["we", "left"]], "tgt": [["wet", "day"], ["early", "end"]]}]
    pairs, description = read_pairs(tmp_path, records)
    assert pairs == [("it rained we left", ["wet day", "early end"])] and "is a reference (--join-lists" in description
    pairs, description = read_pairs(tmp_path, records, join_lists=True)
    assert pairs == [("it rained we left", ["wet day early end"])] and "joined into one summary" in description
