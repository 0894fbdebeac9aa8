"""Filtering a teacher's summaries, and assigning splits when a teacher labels the texts."""

import hypothesis
from hypothesis import strategies as st

from winsum.data_tools.corpus.label_filter import get_rejection_reason
from winsum.data_tools.corpus.splitting import PSEUDO_LABELLED, TEST, TRAIN, UNLABELLED, VALIDATION, SplitAssignment
from winsum.data_tools.corpus.synthetic import generate_reviews


def test_label_filter_rejects_only_degenerate_summaries():
    text = "The tea was very good. " * 5
    expected_reasons = {
        "...": "has no word",
        "<unk> tea": "holds a special token",
        "very good tea " * 3: "runs in a loop",
        "Yum yum yum": None,
        text[:22]: None,
    }
    assert {summary: get_rejection_reason(text, summary) for summary in expected_reasons} == expected_reasons
    long_text = "".join(list(dict(generate_reviews(420, seed=4)))[:2])
    assert get_rejection_reason(long_text, long_text) == "is as long as its text"


class FakeSource:
    name = "rows"

    def __init__(self, text_ids, references):
        self.text_ids = text_ids
        self.references = references

    def iter_chunks(self):
        texts = [f"Text {text_id}" + "!" * (text_id % 3) for text_id in self.text_ids]
        yield texts, [self.references] * len(texts)


def collect_texts(splits, *roles):
    return {text for role in roles for text, _ in splits.iter_examples(role)}


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(1, 400), st.integers(0, 400), st.integers(0, 50))
def test_held_out_texts_are_excluded_from_student_and_teacher_training(
    tmp_path_factory, pair_count, first_unlabelled_id, test_count
):
    spool_path = tmp_path_factory.getbasetemp() / "spool"
    sources = {
        "train": FakeSource(range(pair_count), ["gold"]),
        "unlabelled": FakeSource(range(first_unlabelled_id, first_unlabelled_id + 450), []),
    }
    if test_count:
        sources["test"] = FakeSource(range(300, 300 + test_count), ["gold"])

    before = SplitAssignment(sources, spool_path, has_teacher=True)
    fine_tuning_texts = collect_texts(before, TRAIN)
    held_out_before = collect_texts(before, VALIDATION, TEST)
    assert not collect_texts(before, TRAIN, UNLABELLED) & held_out_before

    sources = sources | {"model-labelled": FakeSource(range(900), ["pseudo label"])}
    after = SplitAssignment(sources, spool_path, has_teacher=True)
    held_out_after = collect_texts(after, VALIDATION, TEST)
    assert held_out_before <= held_out_after
    assert collect_texts(after, TRAIN) == fine_tuning_texts
    assert not held_out_after & collect_texts(after, TRAIN, PSEUDO_LABELLED, UNLABELLED)
    for name, role in (("validation", VALIDATION), ("test", TEST)):
        expected_reference = "pseudo label" if name in after.pseudo_labelled_splits else "gold"
        assert {references[0] for _, references in after.iter_examples(role)} == {expected_reference}
