import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from winsum.trainer.teacher.replies import parse_completion
from winsum.trainer.teacher.schema import EMPTY, REFUSED, Reply

TEXT = "The beans in __init__ were stale, and the title was wrong. 店は領収書を発行できません。"


@pytest.mark.parametrize(
    "template",
    [
        '{"summary": "%s"}',
        '<think>Hm.</think>```json\n{"summary": "**%s**"}\n```',
        'Here is a summary of the text:\n\n"%s"',
        "Sure! Here's a title: %s",
        "<think>Hm.</think> **Title:** %s",
        "Hm.</think>%s",
        "[THINK]Hm.[/THINK]%s",
        "<thinking>Hm.</thinking><answer>%s</answer>",
        "<reasoning>Hm.</reasoning>\n%s",
        "◁think▷Hm.◁/think▷%s",
        "<|begin_of_thought|>Hm.<|end_of_thought|>%s",
        "<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>%s<|return|>",
        "# %s",
        "## Summary\n\n%s",
        "```text\n%s\n```",
        "`%s`",
        "_%s_",
        "> %s",
        "- %s",
        "[%s](http://localhost/)",
        "Hier ist die Zusammenfassung: %s",
        "Voici le résumé : « %s »",
        "Aquí tienes el resumen:\n%s",
        "Вот краткое содержание: %s",
        "要約：%s",
        "以下是摘要：「%s」",
        "요약: %s",
    ],
)
def test_wrapper_is_removed(template):
    assert parse_completion(template % "Stale beans", TEXT) == Reply("Stale beans")


@pytest.mark.parametrize(
    "summary",
    [
        "I can't stop eating these",
        '"Fresh" is not "stale"',
        "Summary judgment: denied",
        "Wrong title on the can: stale beans",
        "Warning: stale beans",
        "#1 beans",
        "1. FC Köln wins",
        "- 5 degrees",
        "Bug in __init__",
        "2*3*4 is f**king s**t",
        "List<String> in C:\\_temp",
        "Das kann ich nicht empfehlen",
        "領収書を発行できません",
        "Sorry I bought these",
    ],
)
def test_content_is_preserved(summary):
    assert parse_completion(summary, TEXT) == Reply(summary)


@pytest.mark.parametrize(
    "completion",
    [
        "As an AI model, I have no taste.",
        "Es tut mir leid, aber dabei kann ich nicht helfen.",
        "Je suis désolé, mais je ne peux pas vous aider.",
        "Lo siento, no puedo ayudar con eso.",
        "Извините, я не могу помочь с этим.",
        "申し訳ありませんが、そのご依頼にはお応えできません。",
        "抱歉，我无法协助处理该请求。",
        "죄송하지만 도와드릴 수 없습니다.",
    ],
)
def test_refusal_is_not_a_summary(completion):
    assert parse_completion(completion, TEXT) == Reply("", REFUSED)


@pytest.mark.parametrize("completion", ["<think>Unterminated", '{"summary": null}', "```\n```"])
def test_completion_without_a_summary_is_empty(completion):
    assert parse_completion(completion, TEXT) == Reply("", EMPTY)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text('ab1 \n#*_`->[]():"{}'))
def test_any_completion_gives_either_a_summary_or_an_error(completion):
    for wrapped_completion in (completion, json.dumps({"summary": completion})):
        reply = parse_completion(wrapped_completion, TEXT)
        assert bool(reply.summary) != bool(reply.error)
