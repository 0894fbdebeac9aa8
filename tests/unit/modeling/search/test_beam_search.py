import itertools

import numpy as np
import pytest
import torch

from tests.support import reference_model
from tests.support.factories import ATTENTION_SCORES, ATTENTION_WINDOWS, create_random_model, create_random_rows
from tests.support.search import SOURCES, create_search, get_packed_ids, run_search
from winsum.modeling.batch import pad_source_tensors
from winsum.modeling.text.token_ids import END_ID, FIRST_TEXT_TOKEN_ID, FORM_COUNT


def create_three_token_model(**settings):
    """Returns a model that generates three tokens, always in surface form 0, and a source for it."""
    vocab_size = FIRST_TEXT_TOKEN_ID + 3
    model = create_random_model(vocab_size=vocab_size, **settings)
    model.generator.token_case_bias.data[:, 0] = 10
    model.generator.token_no_space_bias.data[:] = -10
    return model, create_random_rows([14], vocab_size=vocab_size)[0]


@torch.no_grad()
def compute_reference_score(model, source, target, length_penalty):
    """The end token is scored unless `target` has max_length, which is 3."""
    steps = list(reference_model.iterate_steps(model, source, target))[:3]
    return sum(step.token_log_prob.item() for step in steps) / len(steps) ** length_penalty


@pytest.mark.parametrize("window", ATTENTION_WINDOWS)
@pytest.mark.parametrize("length_penalty", [0.0, 1.3])
def test_wide_beam_matches_exhaustive_search(window, length_penalty):
    model, source = create_three_token_model(window=window, coverage=1.0)
    packed_ids = [FORM_COUNT * token_id for token_id in range(FIRST_TEXT_TOKEN_ID, FIRST_TEXT_TOKEN_ID + 3)]
    targets = [list(target) for length in (1, 2, 3) for target in itertools.product(packed_ids, repeat=length)]
    expected = sorted(
        ((compute_reference_score(model, source, target, length_penalty), target) for target in targets), reverse=True
    )
    (hypotheses,) = run_search(
        model, [source], beam_size=64, n_best=39, max_length=3, no_repeat=0, length_penalty=length_penalty
    )
    assert [hypothesis.packed_ids for hypothesis in hypotheses] == [target for _, target in expected]
    assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx([score for score, _ in expected])


@pytest.mark.parametrize(("window", "score"), list(itertools.product(ATTENTION_WINDOWS, ATTENTION_SCORES)))
@pytest.mark.parametrize("beam_size", [1, 3])
def test_batched_search_matches_unbatched_search(window, score, beam_size):
    model = create_random_model(window=window, score=score)
    model.generator.vocab_bias.data[END_ID] += 2.5  # rows then finish at different steps
    model.generator.bias.data[-1] += 2
    settings = {"beam_size": beam_size, "guidance": 1.0, "max_length": 9}
    batched = get_packed_ids(run_search(model, SOURCES, **settings))
    assert batched == [get_packed_ids(run_search(model, [source], **settings))[0] for source in SOURCES]


@torch.no_grad()
def test_gpu_sync_interval_does_not_change_hypotheses():
    model = create_random_model(coverage=1.0, decoder_layers=2)
    model.generator.vocab_bias.data[END_ID] += 1
    settings = {"beam_size": 3, "max_length": 22}
    expected = create_search(model, SOURCES, **settings).find_hypotheses()
    search = create_search(model, SOURCES, **settings)
    search._runtime.on_gpu = True
    assert get_packed_ids(search.find_hypotheses()) == get_packed_ids(expected)


@pytest.mark.parametrize("no_repeat", [1, 3])
def test_resized_history_matches_preallocated_history(monkeypatch, no_repeat):
    model = create_random_model()
    settings = {"min_length": 40, "max_length": 40, "no_repeat": no_repeat}
    with_resizing = get_packed_ids(run_search(model, SOURCES, **settings))
    monkeypatch.setattr("winsum.modeling.search.beam_search._INITIAL_HISTORY_CAPACITY", 64)
    assert with_resizing == get_packed_ids(run_search(model, SOURCES, **settings))


@pytest.mark.parametrize("no_repeat", [1, 2, 3])
def test_hypotheses_satisfy_length_limits_and_ngram_blocking(no_repeat):
    results = run_search(
        create_random_model(), SOURCES, beam_size=4, n_best=4, min_length=7, max_length=10, no_repeat=no_repeat
    )
    for hypothesis in itertools.chain(*results):
        token_ids = [packed_id // FORM_COUNT for packed_id in hypothesis.packed_ids]
        ngrams = [tuple(token_ids[start : start + no_repeat]) for start in range(len(token_ids) - no_repeat + 1)]
        assert 7 <= len(token_ids) <= 10 and min(token_ids) >= FIRST_TEXT_TOKEN_ID
        assert len(set(ngrams)) == len(ngrams)
    assert min(map(len, results)) >= 4


@torch.no_grad()
def test_guidance_changes_scores_unless_document_vector_equals_mean():
    model, source = create_three_token_model()
    document_vector = model.encode(*pad_source_tensors([source])).document_vector[0]

    def compute_scores(guidance):
        (hypotheses,) = run_search(model, [source], beam_size=3, max_length=2, guidance=guidance)
        return [hypothesis.score for hypothesis in hypotheses]

    unguided_scores = compute_scores(guidance=0.0)
    model.document_encoder.mean_vector.copy_(document_vector)
    assert compute_scores(guidance=1.0) == pytest.approx(unguided_scores)
    model.document_encoder.mean_vector.copy_(-document_vector)
    assert compute_scores(guidance=1.0) != pytest.approx(unguided_scores)


@torch.no_grad()
@pytest.mark.parametrize("target_lengths", [[2, 6, 0, 4], [2, 6, 0, 4, 1, 1, 9, 3, 0, 2, 2, 5]])
def test_mean_log_probs_match_reference(target_lengths):
    """The 12-row case also covers batch compaction."""
    model = create_random_model().eval()
    targets = create_random_rows(target_lengths, seed=1)
    sources = SOURCES[: len(targets)]
    search = create_search(model, sources, guidance=2.0)
    mean_log_probs = search.compute_mean_log_probs([target.tolist() for target in targets])
    for mean_log_prob, source, target in zip(mean_log_probs, sources, targets, strict=True):
        expected = np.mean(
            [step.token_log_prob + step.form_log_prob for step in reference_model.iterate_steps(model, source, target)]
        )
        assert mean_log_prob == pytest.approx(expected)
