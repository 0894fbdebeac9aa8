import json
from contextlib import closing

import pytest
import torch
import transformers

from tests.support.tiny_teacher import save_tiny_teacher
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.errors import InputError
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher import local
from winsum.trainer.teacher.pretrained import PretrainedTeacher
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.schema import TRUNCATED
from winsum.trainer.teacher.teacher import Teacher

BART_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


def test_ctranslate2_and_transformers_generate_identical_chat_replies(tmp_path, monkeypatch):
    pairs = list(dict(generate_reviews(420, seed=4)).items())
    teacher = PretrainedTeacher(str(save_tiny_teacher(tmp_path, pairs, is_chat=True)))
    prompt = Prompt.from_settings(TeacherSettings(teacher="chat", teacher_max_tokens=6), pairs[:2], is_chat=True)

    def collect_replies(expect_ctranslate2):
        backend = local.LocalBackend(teacher, prompt, torch.device("cpu"))
        assert (backend._ctranslate2_model is not None) == expect_ctranslate2
        replies = {}
        backend.generate_replies([text for text, _ in pairs[:60]], replies.__setitem__)
        return replies

    monkeypatch.setattr(local, "_CTRANSLATE2_COMPUTE_TYPE", "float32")  # random weights amplify quantization error
    ctranslate2_replies = collect_replies(expect_ctranslate2=True)
    monkeypatch.setattr(local, "_convert_to_ctranslate2", lambda *_: None)
    transformers_replies = collect_replies(expect_ctranslate2=False)
    assert {reply.error for reply in transformers_replies.values()} >= {None, TRUNCATED}
    assert ctranslate2_replies == transformers_replies


def test_generation_config_is_applied_and_bart_gets_no_prefix(tmp_path):
    pairs = list(dict(generate_reviews(40, seed=4)).items())
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_teacher(tmp_path, pairs, is_chat=False))
    sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in BART_SIZES.items()}
    token_ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "forced_eos_token_id": None}
    config = transformers.BartConfig(vocab_size=len(tokenizer), d_model=16, init_std=0.5, **sizes, **token_ids)
    model = transformers.BartForConditionalGeneration(config).eval()
    model.final_logits_bias[0, :3] = torch.tensor([-20.0, 20.0, -20.0])  # EOS follows as soon as min_length allows
    model.generation_config.update(num_beams=3, min_length=6, max_length=200, no_repeat_ngram_size=2)
    model.save_pretrained(tmp_path)
    texts = [text for text, _ in pairs[:4]]
    with closing(
        Teacher(TeacherSettings(teacher=str(tmp_path)), [], tmp_path / "cache", DistributedContext())
    ) as teacher:
        summaries = [reply.summary for reply, _ in teacher.label_inputs(texts)]
    output_ids = [model.generate(**tokenizer(text, return_tensors="pt"))[0] for text in texts]
    assert summaries == tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    assert {len(summary.split()) for summary in summaries} == {5}


def test_remote_code_is_never_executed(tmp_path):
    marker_path = tmp_path / "executed"
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never executed"):
        PretrainedTeacher(str(tmp_path))
    assert not marker_path.exists()
