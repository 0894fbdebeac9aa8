"""Labelling and distillation, with the real OpenAI client against a fake server, and with a tiny random T5 model."""

import json
import math
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import winsum
from tests.support.fake_teacher import FakeTeacherServer, get_first_words
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import find_free_port, run_command
from tests.support.row_files import read_rows, write_lines
from tests.support.tiny_teacher import save_tiny_teacher
from tests.support.training import TINY_SETTINGS, build_train_command, format_flags, read_metric, write_pairs
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.data_tools.settings import DataSettings
from winsum.launch import label as label_command
from winsum.launch.batch_inference.labelling import LabelJob
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.serialization.weights import load_bundle
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher.labelling import label_training_texts
from winsum.trainer.teacher.prompts import Prompt

PAIRS = list(dict(generate_reviews(420, seed=4)).items())
TEXTS = [text for text, _ in PAIRS]
SHORT_RUN_SETTINGS = TINY_SETTINGS | {"max_steps": 3, "eval_rows": 5}
API_KEY = "sk-not-to-be-written"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("WINSUM_TEACHER_API_KEY", API_KEY)
    with FakeTeacherServer() as running_server:
        yield running_server


@pytest.fixture
def run_label(tmp_path, server):
    """Returns a function that runs `winsum label` on its `texts` and returns the summaries."""

    def label_texts(texts, **overrides):
        paths = {"input": write_lines(tmp_path / "in.txt", texts), "output": tmp_path / "out.jsonl"}
        label_command.main(format_flags(**{"teacher": "big", "teacher_url": server.url} | paths | overrides))
        return [row["summary"] for row in read_rows(paths["output"])]

    return label_texts


def read_held_out_texts(corpus):
    return {text for split in ("validation", "test") for text, _ in corpus.read_held_out_rows(split)}


def assert_api_key_not_stored(directory):
    assert not any(API_KEY.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_invalid_replies_are_counted_and_transient_errors_are_retried(run_label, server, capsys):
    def override_response(text, attempt):
        if text == "slow" and attempt == 1:
            time.sleep(3)
        return {
            "busy": 429 if attempt < 3 else None,
            "fails once": 503 if attempt < 2 else None,
            "always fails": 500,
            "too long": (400, "exceeds the context length"),
            "empty": {"message": {"content": " "}},
            "truncated": {"finish_reason": "length"},
            "filtered": {"finish_reason": "content_filter"},
            "refusal": {"message": {"content": "I'm sorry, but I can't help with that."}},
        }.get(text)

    server.override_response = override_response
    valid_texts = ["valid", "busy", "fails once", "slow", "valid"]
    invalid_texts = ["always fails", "too long", "empty", "truncated", "filtered", "refusal", ""]
    summaries = run_label(valid_texts + invalid_texts, teacher_timeout=1.5, teacher_retries=2)
    assert summaries == valid_texts + [""] * len(invalid_texts)
    stderr = capsys.readouterr().err
    assert "5 of 12 rows" in stderr
    assert "1 failed, 1 rejected by the server, 1 empty, 1 truncated, 2 refused, 1 blank text" in stderr
    assert [server.attempt_counts[text] for text in ("valid", "busy", "always fails", "too long")] == [1, 3, 3, 1]


@pytest.mark.parametrize("status", [401, 404, 307, 500, 400])
def test_persistent_error_status_aborts_early_and_redacts_the_api_key(run_label, server, tmp_path, status):
    server.override_response = lambda text, attempt: status
    with pytest.raises(winsum.InputError, match=f"{status}: .*denied for Bearer .key.") as error:
        run_label(TEXTS, teacher_retries=0)
    assert API_KEY not in str(error.value)
    assert server.attempt_counts.total() < 60
    assert not (tmp_path / "out.jsonl").exists()
    # No redirect is followed. HTTP 400 is retried once, without response_format.
    assert max(server.attempt_counts.values()) == 1 + (status == 400)


def test_response_cache_survives_failure_truncated_line_and_higher_row_limit(run_label, server, tmp_path):
    server.override_response = lambda text, attempt: 500 if len(server.success_counts) >= 15 else None
    with pytest.raises(winsum.InputError, match="consecutive requests"):
        run_label(TEXTS[:60], teacher_retries=0)
    (cache_path,) = tmp_path.glob(".out.jsonl.teacher/*/replies-*")
    cache_path.write_bytes(cache_path.read_bytes() + cache_path.read_bytes()[:30])
    server.override_response = lambda text, attempt: None
    assert run_label(TEXTS[:60], teacher_rows=40) == list(map(get_first_words, TEXTS[:40]))
    assert run_label(TEXTS[70::-1]) == list(map(get_first_words, TEXTS[70::-1]))
    assert server.success_counts == dict.fromkeys(TEXTS[:71], 1)
    assert server.authorization_headers == {f"Bearer {API_KEY}"}
    assert_api_key_not_stored(tmp_path)
    run_label(TEXTS[:1], teacher_prompt="Another prompt\n\n{text}")
    assert server.success_counts[TEXTS[0]] == 2


def test_permanently_rejected_texts_do_not_abort_a_rerun(run_label, server):
    server.override_response = lambda text, attempt: 400 if text in TEXTS[20:40] else None
    assert run_label(TEXTS[:40]) == run_label(TEXTS[:40]) == [*map(get_first_words, TEXTS[:20]), *[""] * 20]


def test_unsupported_parameters_are_replaced_or_omitted(run_label, server):
    server.rejected_parameters = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "'temperature' does not support 0",
        "response_format": "Guided decoding is disabled",
    }
    assert run_label(TEXTS[:5], teacher_concurrency=1, teacher_max_tokens=50) == list(map(get_first_words, TEXTS[:5]))
    assert len(server.requests) == 3 + 5
    assert server.requests[-1].keys() == {"model", "messages", "max_completion_tokens"}
    assert server.requests[-1]["max_completion_tokens"] == 50


def test_structured_output_and_content_parts_are_decoded(run_label, server):
    contents = {
        "json": '{"summary": "Stale beans"}',
        "parts": [{"type": "thinking", "text": "Hm."}, {"type": "text", "text": "Stale "}, {"text": "beans"}],
        "refusal": [{"type": "refusal", "refusal": "No."}],
    }
    server.override_response = lambda text, attempt: {"message": {"content": contents[text]}}
    assert run_label(list(contents)) == ["Stale beans", "Stale beans", ""]
    assert server.requests[0]["response_format"]["type"] == "json_schema"


def test_aborted_reply_is_counted_and_requested_again(run_label, server, capsys):
    server.override_response = lambda text, attempt: {"finish_reason": "abort"} if text == "b" and attempt < 2 else None
    assert run_label(["a", "b"]) == ["a", ""]
    assert "1 failed" in capsys.readouterr().err
    assert run_label(["a", "b"]) == ["a", "b"]
    assert server.attempt_counts == {"a": 1, "b": 2}


@pytest.mark.parametrize("text_count", [23, 200])
def test_exhausted_credit_ends_the_job_and_a_rerun_completes_it(run_label, server, text_count):
    texts = TEXTS[:text_count]
    server.override_response = lambda text, attempt: None if text in texts[:20] else (400, "Credit is too low.")
    with pytest.raises(winsum.InputError, match="Credit is too low"):
        run_label(texts, teacher_concurrency=2)
    assert len(server.requests) < 60
    server.override_response = lambda text, attempt: None
    assert run_label(texts) == list(map(get_first_words, texts))
    assert server.success_counts == dict.fromkeys(texts, 1)


@pytest.mark.parametrize("text_count", [3, 200])
def test_only_truncated_replies_end_the_job(run_label, server, tmp_path, text_count):
    server.override_response = lambda text, attempt: {"finish_reason": "length"}
    with pytest.raises(winsum.InputError, match="truncated; raise --teacher-max-tokens"):
        run_label(TEXTS[:text_count])
    assert len(server.requests) < 30
    assert not (tmp_path / "out.jsonl").exists()


def test_higher_max_tokens_requests_only_truncated_replies(run_label, server):
    server.override_response = lambda text, attempt: {"finish_reason": "length"} if text == "b" else None
    assert run_label(["a", "b"], teacher_max_tokens=77) == run_label(["a", "b"], teacher_max_tokens=9) == ["a", ""]
    assert server.attempt_counts == {"a": 1, "b": 1}
    server.override_response = lambda text, attempt: None
    assert run_label(["a", "b"], teacher_max_tokens=4000) == run_label(["a", "b"], teacher_max_tokens=77) == ["a", "b"]
    assert server.attempt_counts == {"a": 1, "b": 2}


def test_resumed_job_retries_the_failed_rows_of_completed_chunks(run_label, server, monkeypatch):
    monkeypatch.setattr(LabelJob, "chunk_rows", 2)
    server.override_response = lambda text, attempt: {"b": 500, "c": 401}.get(text)
    with pytest.raises(winsum.InputError, match="401"):
        run_label(["a", "b", "c"], teacher_retries=0)
    server.override_response = lambda text, attempt: None
    assert run_label(["a", "b", "c"]) == ["a", "b", "c"]


def test_prompt_columns_are_substituted_and_unknown_placeholders_are_rejected(server, tmp_path):
    rows = [{"text": "same {Score}", "Score": score} for score in (1, 5)]
    paths = {"input": write_lines(tmp_path / "in.jsonl", map(json.dumps, rows)), "output": tmp_path / "out.txt"}
    flags = format_flags(teacher="big", teacher_url=server.url, **paths)
    label_command.main([*flags, '--teacher-prompt={"a": 1}\n\n{Score}: {text}'])
    assert paths["output"].read_text().splitlines() == ["1: same {Score}", "5: same {Score}"]
    with pytest.raises(winsum.InputError, match=r"unknown placeholder \{Stars\}.*'Score'"):
        label_command.main([*flags, "--teacher-prompt={Stars}: {text}"])


def test_training_substitutes_prompt_columns(server, tmp_path):
    rows = [{"text": text, "id": index} for index, text in enumerate(TEXTS[:30])]
    builder = CorpusBuilder(DataSettings(unlabelled=str(write_lines(tmp_path / "in.jsonl", map(json.dumps, rows)))))
    settings = TeacherSettings(teacher="big", teacher_url=server.url, teacher_prompt="Title\n\n{id} {text}")
    labels = label_training_texts(settings, builder, tmp_path / "teacher", DistributedContext(), False, lambda: None)
    assert read_rows(labels.path) == [
        {"text": row["text"], "summary": get_first_words(f"{row['id']} {row['text']}")} for row in rows
    ]


def test_label_examples_exclude_the_rows_that_training_holds_out(server, tmp_path, monkeypatch):
    data_path = write_pairs(tmp_path / "data.jsonl", PAIRS)
    labels_path = tmp_path / "labels.jsonl"
    teacher_pairs = []
    create_prompt = Prompt.from_settings

    def record_pairs(settings, pairs, is_chat):
        teacher_pairs.extend(pairs)
        return create_prompt(settings, pairs, is_chat)

    monkeypatch.setattr(Prompt, "from_settings", record_pairs)
    paths = {"input": data_path, "examples": data_path, "output": labels_path}
    label_command.main(format_flags(teacher="big", teacher_url=server.url, label_column="label", **paths))
    data_settings = DataSettings(data=str(data_path), teacher_labels=str(labels_path), label_column="label")
    corpus = CorpusBuilder(data_settings).prepare_corpus()
    assert {text for text, _ in teacher_pairs} == {*TEXTS} - read_held_out_texts(corpus)
    assert corpus.tokenizer.decode(corpus.summaries.get_rows()[-1]) == get_first_words(teacher_pairs[-1][0])


def test_chat_request_contains_few_shot_examples_and_the_custom_prompt(run_label, server, tmp_path):
    examples_path = write_pairs(tmp_path / "pairs.jsonl", PAIRS[:30])
    run_label(["a {text} here"], examples=examples_path, teacher_prompt="Title {{x}}:\n\n{text}")
    *few_shot_turns, last_turn = [message["content"] for message in server.requests[0]["messages"]]
    assert last_turn == "Title {x}:\n\na {text} here"
    assert len(few_shot_turns) == 8
    few_shot_texts = [turn.split("\n\n")[1] for turn in few_shot_turns[::2]]
    assert set(zip(few_shot_texts, few_shot_turns[1::2], strict=True)) <= {*PAIRS}


def test_teacher_rows_limits_parquet_output_to_the_first_rows(server, tmp_path):
    paths = {"input": tmp_path / "in.parquet", "output": tmp_path / "out.parquet"}
    pq.write_table(pa.table({"id": range(9), "text": TEXTS[:9]}), paths["input"])
    label_command.main(format_flags(teacher="big", teacher_url=server.url, teacher_rows=2, **paths))
    assert read_rows(paths["output"]) == [
        {"id": row, "text": TEXTS[row], "summary": get_first_words(TEXTS[row])} for row in range(2)
    ]


def test_two_ranks_request_each_distinct_text_once(server, tmp_path):
    texts = [f"text number {index % 100} of many" for index in range(1100)]
    paths = {"input": write_lines(tmp_path / "in.txt", texts), "output": tmp_path / "out.jsonl"}
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    flags = format_flags(teacher="big", teacher_url=server.url, **paths)
    run_command(
        [*launcher, f"--main_process_port={find_free_port()}", str(REPOSITORY_ROOT / "launch/label.py"), *flags]
    )
    assert [row["summary"] for row in read_rows(paths["output"])] == list(map(get_first_words, texts))
    assert server.success_counts == dict.fromkeys(texts, 1)
    assert len(list(tmp_path.glob(".*.teacher/*/replies-*"))) == 2


def test_distillation_stops_resumes_and_reports(server, tmp_path, monkeypatch):
    data_path = write_pairs(tmp_path / "data.jsonl", PAIRS[:250] + [(text, "") for text in TEXTS[250:300]])
    run_directory = tmp_path / "run"
    stop_path = tmp_path / "stop"
    settings = SHORT_RUN_SETTINGS | {
        "data": data_path,
        "output_dir": run_directory,
        "unlabelled": write_lines(tmp_path / "unlabelled.txt", TEXTS[200:]),
        "teacher": "big",
        "teacher_url": server.url,
    }
    monkeypatch.setenv("WINSUM_STOP_FILE", str(stop_path))
    server.override_response = lambda text, attempt: stop_path.touch() if len(server.success_counts) >= 20 else None
    command = build_train_command(["--multi_gpu", "--num_processes=2"], **settings)
    assert "labels so far saved" in run_command(command, expected_status=1)
    assert 20 <= len(server.success_counts) < 60
    stop_path.unlink()
    server.override_response = lambda text, attempt: None
    report = winsum.train(**settings)
    assert set(server.success_counts.values()) == {1}

    labels_path = run_directory / "teacher/labels.jsonl"
    corpus = CorpusBuilder(DataSettings(data=str(data_path), teacher_labels=str(labels_path))).prepare_corpus()
    held_out_texts = read_held_out_texts(corpus)
    assert len(held_out_texts) == 100
    assert {row["text"] for row in read_rows(labels_path)} == {*TEXTS} - held_out_texts
    few_shot_messages = [message for request in server.requests for message in request["messages"][:-1]]
    assert not any(message["content"].split("\n\n")[-1] in held_out_texts for message in few_shot_messages)
    assert report["data"]["rows"]["train"] == 150
    assert report["data"]["rows"]["model-labelled"] == len(TEXTS) - 100
    assert set(report["teacher"]["scores"]) == {"student", "teacher"}
    assert report["teacher"]["texts_per_second"] > 0
    assert "teacher (big)" in (run_directory / "report.html").read_text()
    model_card = (run_directory / "model/README.md").read_text()
    assert "model-labelled summaries were written by `big`" in model_card
    assert server.url not in model_card
    assert_api_key_not_stored(tmp_path)

    server.override_response = lambda text, attempt: 401
    assert winsum.train(**settings | {"max_steps": 4})["training"]["steps"] == 4
    with pytest.raises(winsum.InputError, match="different data or teacher settings"):
        winsum.train(**settings | {"max_steps": 5, "teacher": "bigger"})


def test_report_warns_of_teacher_agreement_without_gold_summaries(server, tmp_path):
    unlabelled_path = write_lines(tmp_path / "unlabelled.txt", TEXTS[:80])
    settings = SHORT_RUN_SETTINGS | {"output_dir": tmp_path / "run", "unlabelled": unlabelled_path}
    with pytest.raises(winsum.InputError, match="--teacher can write"):
        winsum.train(**settings)
    report = winsum.train(teacher="big", teacher_url=server.url, **settings)
    assert report["data"]["rows"] == {"train": 0, "validation": 4, "test": 4, "model-labelled": 72}
    assert any("agreement with the teacher" in warning for warning in report["warnings"])


def test_gold_summaries_have_twice_the_loss_weight_of_pseudo_labels(tmp_path):
    """Each text has a gold summary and a pseudo-label, so the loss weights determine their probability ratio."""
    gold_path = write_pairs(tmp_path / "gold.jsonl", [(text, "people") for text in TEXTS])
    other_texts = [f"Order {index} was late." for index in range(4)]  # only distinct texts add their summary's tokens
    labels_path = write_pairs(tmp_path / "labels.jsonl", [(text, "model") for text in [*TEXTS, *other_texts]])
    settings = TINY_SETTINGS | {"max_steps": 120, "learning_rate": 0.02}
    winsum.train(gold_path, tmp_path / "run", teacher_labels=labels_path, **settings)
    bundle = load_bundle(tmp_path / "run")
    sources = bundle.tokenizer.encode(TEXTS[:20]).get_rows()

    def compute_mean_nll(summary):
        targets = bundle.tokenizer.encode([summary] * len(sources)).get_rows()
        _, nll = TrainingLoss()(bundle.model, Batch.from_rows(sources, targets))
        return nll.item() / len(sources)

    assert compute_mean_nll("model") - compute_mean_nll("people") == pytest.approx(math.log(2), abs=0.35)


def test_unlabelled_texts_train_the_tokenizer_and_denoise_stage_without_a_teacher(tmp_path):
    data_path = write_pairs(tmp_path / "data.jsonl", PAIRS[:60])
    texts = [f"The zeppelin {index} has landed in the rain." for index in range(4000)]
    unlabelled_path = write_lines(tmp_path / "unlabelled.txt", texts)
    settings = SHORT_RUN_SETTINGS | {"max_steps": 41, "denoise_steps": 40}
    report = winsum.train(data_path, tmp_path / "run", unlabelled=unlabelled_path, **settings)
    assert report["data"]["rows"]["unlabelled"] == 4000
    assert "▁zeppelin" in winsum.Summarizer.from_pretrained(tmp_path / "run").bundle.tokenizer.tokens
    losses = read_metric(tmp_path / "run")
    assert losses[40] < losses[41] - 1  # the denoise stage fits the single sentence template; step 41 is the main stage


def test_local_teacher_is_fine_tuned_on_gold_pairs_and_distilled(tmp_path, monkeypatch):
    monkeypatch.setattr("winsum.trainer.teacher.fine_tuning._LEARNING_RATE", 0.02)
    data_path = write_pairs(tmp_path / "data.jsonl", [(text, "Stale pasta") for text in TEXTS[:40]])
    unlabelled_path = write_lines(tmp_path / "unlabelled.txt", [*TEXTS[40:80], "pasta " * 900])
    teacher = save_tiny_teacher(tmp_path / "t5", PAIRS, is_chat=False)
    report = winsum.train(
        data_path, tmp_path / "run", unlabelled=unlabelled_path, teacher=teacher, **SHORT_RUN_SETTINGS
    )
    assert report["teacher"].items() >= {"name": "t5", "tuned_steps": 15, "labelled": 81}.items()
    assert {row["summary"] for row in read_rows(tmp_path / "run/teacher/labels.jsonl")} == {"Stale pasta"}
