import numpy as np
import pytest
import torch

from tests.support import reference_model
from tests.support.factories import create_random_model, create_random_rows
from winsum.modeling.batch import pad_source_tensors
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.search.sampling import sample_categorical, sample_summaries
from winsum.modeling.text.token_ids import END_ID, FIRST_TEXT_TOKEN_ID, FORM_COUNT


def test_categorical_frequencies_match_weights():
    torch.manual_seed(0)
    weights = torch.zeros(20000, 150)
    weights[:, [5, 70, 149]] = torch.tensor([1.0, 3.0, 4.0])
    values, counts = sample_categorical(weights).unique(return_counts=True)
    assert values.tolist() == [5, 70, 149]
    assert (counts / 20000).tolist() == pytest.approx([1 / 8, 3 / 8, 4 / 8], abs=0.01)


@pytest.mark.parametrize("static_shapes", [False, True])
@torch.no_grad()
def test_samples_are_grouped_by_source_and_match_model_distribution(static_shapes):
    model = create_random_model().eval()
    model.generator.bias.data[-1] = -30  # the gate then always copies
    sources = [FORM_COUNT * np.array([10]), FORM_COUNT * np.array([15, 20])]
    encoder_output = model.encode(*pad_source_tensors(sources))
    samples, log_probs = sample_summaries(StepDecoder(model), encoder_output, 2000, 1, 1e-4, static_shapes)
    assert (samples[:2000] // FORM_COUNT).tolist() == [[10]] * 2000
    expected_log_prob = next(reference_model.iterate_steps(model, sources[1], sources[1])).token_log_prob.item()
    copies_first_token = (samples[2000:, 0] // FORM_COUNT == 15).numpy()
    assert copies_first_token.mean() == pytest.approx(np.exp(expected_log_prob), abs=0.04)
    assert log_probs.numpy()[2000:][copies_first_token] == pytest.approx(expected_log_prob, abs=1e-5)


@pytest.mark.parametrize("static_shapes", [False, True])
@torch.no_grad()
def test_samples_are_padded_after_end_token_and_have_teacher_forcing_log_probs(static_shapes):
    model = create_random_model().eval()
    model.generator.vocab_bias[END_ID] += 2.5
    model.generator.vocab_bias[:END_ID] = model.generator.vocab_bias[END_ID + 1 : FIRST_TEXT_TOKEN_ID] = -100
    (source,) = create_random_rows([9])
    encoder_output = model.encode(*pad_source_tensors([source]))
    samples, log_probs = sample_summaries(StepDecoder(model), encoder_output, 24, 5, 0.0, static_shapes)
    lengths = (samples != 0).sum(1).tolist()
    assert min(lengths) < max(lengths) == 5
    for sample, length, log_prob in zip(samples.tolist(), lengths, log_probs, strict=True):
        assert length == 5 or sample[length - 1 :] == [END_ID * FORM_COUNT] + [0] * (5 - length)
        steps = list(reference_model.iterate_steps(model, source, sample[:length]))[:length]
        assert log_prob.item() == pytest.approx(sum(step.token_log_prob for step in steps).item(), abs=1e-4)
