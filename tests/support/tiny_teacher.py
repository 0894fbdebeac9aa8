"""Tiny Hugging Face models with random weights."""

import tokenizers
import torch
import transformers


def save_tiny_teacher(directory, pairs, is_chat):
    """Saves a Llama chat model or a T5 model whose vocabulary is the words of `pairs`. Returns `directory`."""
    words = sorted({word for pair in pairs for text in pair for word in text.split()})
    vocabulary = {word: token_id for token_id, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special_tokens = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=256, **special_tokens)
    torch.manual_seed(0)
    vocab_config = {"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 1}
    if is_chat:
        tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} </s> {% endfor %}It"
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **vocab_config, initializer_range=0.5))
        model.lm_head.weight.data[1] *= 3  # scales the EOS logit, so that some replies end before max_tokens
    else:
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **vocab_config))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
