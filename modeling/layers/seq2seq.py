"""The encoder-decoder model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from winsum.modeling.batch import Batch, unpack_token_ids
from winsum.modeling.layers.decoder import Decoder
from winsum.modeling.layers.document_encoder import DocumentEncoder
from winsum.modeling.layers.embedding import Embedding
from winsum.modeling.layers.encoder import Encoder
from winsum.modeling.layers.generator import GeneratorWeights, OutputLogits, PointerGenerator
from winsum.modeling.layers.sampled_generator import SampledGenerator
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.ops.decoder import arrange_pointer_keys, decode_sequence
from winsum.modeling.ops.decoder.types import Alignment, EncoderOutput
from winsum.modeling.ops.dropout import apply_dropout
from winsum.modeling.ops.linear import apply_linear, prepare_linear
from winsum.modeling.runtime.rng import sample_uniform
from winsum.modeling.runtime.shapes import round_up, take_first_rows
from winsum.modeling.settings import LENGTH_CONDITIONS, ModelSettings

_LENGTH_CONDITIONING_SCALE = 4  # multiplies `length_conditioning_weight`, and with it its effective learning rate


class TeacherForcingOutput(NamedTuple):
    """For the M scored tokens of a batch."""

    generator: PointerGenerator
    logits: OutputLogits
    source_token_ids: Tensor  # [M, S]
    coverage: Tensor  # [M, S] or [M, 0]
    alignments: list[Alignment]  # one per step, if requested
    document_vector: Tensor  # [R, E] or [R, 0]


class Seq2SeqModel(nn.Module):
    """Parameters stay fp32. Each pass casts them to `dtype`, so mixed precision is the same under DDP and DeepSpeed."""

    def __init__(self, settings: ModelSettings, vocab_size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.settings = settings
        self.vocab_size = vocab_size
        self.dtype = dtype
        self.embedding = Embedding(vocab_size, settings.embedding_size)
        self.encoder = Encoder(settings)
        self.decoder = Decoder(settings)
        self.generator = GeneratorWeights(settings, vocab_size)
        self._conditioning_sizes = [8 * settings.hidden_size, sum(self.generator.output_sizes)]
        conditioning_size = sum(self._conditioning_sizes)
        self.document_encoder = DocumentEncoder(settings, vocab_size, conditioning_size) if settings.gist else None
        self.length_conditioning_weight = (
            nn.Parameter(torch.zeros(len(LENGTH_CONDITIONS["usual"]), conditioning_size))
            if settings.length_control
            else None
        )

    @property
    def device(self) -> torch.device:
        return self.embedding.token_weight.device

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def encode(self, source_ids: Tensor, lengths: Tensor, length_condition: Tensor | None = None) -> EncoderOutput:
        """Packed `source_ids` [B, S], their `lengths` [B], and `length_condition` [B, 2] as in `LENGTH_CONDITIONS`."""
        embedded = self.embedding(source_ids, self.dtype, lengths)
        states, final_state = self.encoder(embedded, lengths)
        document_vector = self.document_encoder(states, lengths) if self.document_encoder else final_state[:, :0]
        gate_bias, output_bias = self.compute_conditioning_biases(document_vector, length_condition)
        keys, pointer_keys = self.decoder.attention.project_keys(states)
        return EncoderOutput(
            states=states,
            keys=keys,
            source_index=torch.arange(lengths.shape[0], device=lengths.device),
            lengths=lengths,
            token_ids=unpack_token_ids(source_ids),
            pointer_keys=arrange_pointer_keys(self.settings, pointer_keys),
            final_state=final_state,
            document_vector=document_vector,
            gate_bias=gate_bias,
            output_bias=output_bias,
        )

    def compute_conditioning_biases(
        self, document_vector: Tensor, length_condition: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`gate_bias`, which includes the first decoder layer's own bias, and `output_bias` of an `EncoderOutput`."""
        layer_bias = functional.pad(self.decoder.biases[0], (0, self._conditioning_sizes[1]))
        biases = layer_bias.expand(document_vector.shape[0], -1)
        if self.document_encoder:
            biases = biases + apply_linear(document_vector, self.document_encoder.conditioning_weight)
        if self.length_conditioning_weight is not None and length_condition is not None:
            length_condition = length_condition.to(biases.dtype)
            biases = torch.addmm(
                biases, length_condition, self.length_conditioning_weight, alpha=_LENGTH_CONDITIONING_SCALE
            )
        gate_bias, output_bias = biases.split(self._conditioning_sizes, 1)
        return gate_bias, output_bias

    def teacher_force(
        self, batch: Batch, scheduled_sampling_prob: float = 0.0, return_alignments: bool = False
    ) -> TeacherForcingOutput:
        """Each decoder input is replaced by the model's own prediction with `scheduled_sampling_prob`."""
        encoder_output = self.encode(batch.source_ids, batch.source_lengths, batch.length_condition)
        if (targets_per_source := batch.step_sizes[0] // len(batch.source_lengths)) > 1:
            if batch.target_order is None:
                encoder_output = encoder_output.repeat_rows(targets_per_source)
            else:
                encoder_output = encoder_output.select_rows(batch.target_order // targets_per_source)
        input_ids = batch.input_ids
        if scheduled_sampling_prob:
            input_ids = self._sample_scheduled_inputs(encoder_output, batch, scheduled_sampling_prob)
        generator_arguments = self.generator, self.embedding.token_weight, self.dtype
        if len(batch.sampled_token_ids):
            generator: PointerGenerator = SampledGenerator(*generator_arguments, batch)
        else:
            generator = PointerGenerator(*generator_arguments)

        padded_ids = functional.pad(input_ids, (0, round_up(len(input_ids), 8, 32) - len(input_ids)))
        embedded = apply_dropout(self.embedding(padded_ids, self.dtype), self.settings.dropout, self.training)
        project_inputs = prepare_linear(self.decoder.input_weight, None, self.dtype, not torch.is_grad_enabled())
        gate_bias = batch.repeat_for_inputs(encoder_output.gate_bias)
        decoded = decode_sequence(
            self.decoder.collect_weights(self.dtype),
            encoder_output,
            unpack_token_ids(input_ids),
            take_first_rows(project_inputs(embedded), len(input_ids)) + gate_bias,
            batch.step_sizes,
            return_alignments,
        )
        features, pointer_logits, coverage = map(batch.select_scored, decoded[:3])
        logits = generator(features, pointer_logits, batch.repeat_for_scored(encoder_output.output_bias))
        source_token_ids = batch.repeat_for_scored(encoder_output.token_ids)
        return TeacherForcingOutput(
            generator, logits, source_token_ids, coverage, decoded.alignments, encoder_output.document_vector
        )

    @torch.no_grad()
    def _sample_scheduled_inputs(self, encoder_output: EncoderOutput, batch: Batch, probability: float) -> Tensor:
        """No gradient flows through an argmax, so a separate pass without gradients chooses the inputs [N]."""
        decoder = StepDecoder(self)
        attention = decoder.bind_attention(encoder_output)
        state = decoder.create_initial_state(encoder_output)
        inputs = list(batch.input_ids.split(batch.step_sizes))
        for step, row_count in enumerate(batch.step_sizes[1:]):
            state, probabilities, form_logits = decoder(
                attention, state.take_first_rows(row_count), inputs[step][:row_count]
            )
            predicted_ids = decoder.generator.pack_with_best_form(form_logits, probabilities.argmax(-1))
            use_prediction = sample_uniform((row_count,), predicted_ids.device) < probability
            inputs[step + 1] = torch.where(use_prediction, predicted_ids, inputs[step + 1])
        return torch.cat(inputs)
