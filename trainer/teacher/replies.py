"""Extracts the summary from a chat model's completion.

Structured output is the primary mechanism. The keyword patterns cover local models and endpoints without it. They list
single words, not phrases, and a word that also occurs in the source text is treated as content.
"""

import re
from contextlib import suppress

import msgspec

from winsum.trainer.teacher.plain_text import strip_markdown
from winsum.trainer.teacher.schema import EMPTY, REFUSED, SUMMARY_KEY, Reply

RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": SUMMARY_KEY,
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {
                SUMMARY_KEY: {"type": "string", "description": "The summary alone, as plain text. Empty if you refuse."}
            },
            "required": [SUMMARY_KEY],
            "additionalProperties": False,
        },
    },
}

_REASONING_NAME = r"[\w:]{0,12}(?:think|thought|reason|analysis|reflection|scratchpad)\w{0,8}"
_REASONING_END_PATTERN = re.compile(
    rf"[<\[◁]\|?(?:/|end_){_REASONING_NAME}\|?[>\]▷]|<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal", re.I
)
_REASONING_START_PATTERN = re.compile(rf"[<◁]\|?{_REASONING_NAME}\|?[>▷]|\[think(?:ing)?\]|<\|channel\|?>", re.I)
_CONTROL_TOKEN_PATTERN = re.compile(r"<\|\w+\|>")
_ENCLOSED_PATTERN = re.compile(
    r'"([^"]*)"|“([^”]*)”|„([^“”]*)[“”]|«([^»]*)»|「([^」]*)」|\'([^\']*)\''
    r"|<(?:answer|summary|response|output)>([^<]*)</\w+>"
)
_JSON_PATTERN = re.compile(r"(?:```\w*\s*)?(\{\s*\".*\})\s*(?:```)?", re.DOTALL)
_PREAMBLE_PATTERN = re.compile(r"([^:：\n]{1,120})(?:[:：](?!\d|//)|(?<!\d)[:：](?=\d)|\n)\s*(?=\S)")
_ANNOUNCEMENT_PATTERN = re.compile(r"\bhere(?: is|['’]s)\b", re.I)
_SUMMARY_NOUN_PATTERN = re.compile(
    r"\b(?:summary|tl;dr|\w*fassung|résumé|resum(?:en|o)?|riassunto|sintesi|samenvatting|sammanfattning|sammendrag"
    r"|resumé|yhteenveto|tiivistelmä|podsumowanie|streszczenie|shrnutí|összefoglal\w+|rezumat\w*|özet\w*|ringkasan\w*"
    r"|tóm tắt|резюме|краткое (?:содержание|изложение)|сводка|підсумок|περίληψη"
    r"|(?P<title>title|headline|subject(?: line)?|titel|überschrift|titre|título|titolo|tytuł|başlık|заголовок))\b"
    r"|要約|要旨|概要|まとめ|摘要|总结|總結|タイトル|見出し|标题|標題|요약|제목|สรุป|सारांश|সারাংশ|ملخص|خلاصه|סיכום|תקציר",
    re.I,
)
_ENGLISH_REFUSAL_PATTERN = re.compile(
    r"(?:(?:I['’]m sorry|I am sorry|sorry|I apologi[sz]e|unfortunately)\W+(?:but )?)?I(?: can['’]t| cannot| won['’]t"
    r"|(?: am|['’]m) (?:unable|not able) to) (?:assist|help (?:you )?with|provide|summari[sz]e|comply|fulfil)"
    r"|as an AI\b",
    re.I,
)
# In other languages, a refusal is a first-person inability together with an apology or a word for the task.
_INABILITY_PATTERN = re.compile(
    r"\b(?:(?:ich kann|kann ich)\b.{0,60}\b(?:nicht|kein\w*)|(?:ik kan|kan ik)\b.{0,60}\b(?:niet|geen)"
    r"|je ne (?:peux|suis pas en mesure)|no puedo|não (?:posso|consigo)|non posso|(?:jag kan|kan jag) inte"
    r"|(?:jeg kan|kan jeg) ikke|en voi|nie mogę|nemohu|nemůžu|nu pot|nem tudok|\w+[ae]m(?:am|em|ıyorum|iyorum)"
    r"|saya tidak (?:bisa|dapat)|không thể|не могу|не можу|δεν μπορώ)\b"
    r"|できません|できかね|いたしかね|无法|無法|不能|수 없|ไม่สามารถ|नहीं कर सकत|لا (?:يمكنني|أستطيع)|نمی.?توانم|לא יכול",
    re.I,
)
_APOLOGY_PATTERN = re.compile(
    r"\b(?:tut mir leid|entschuldig|désolé|lo siento|lo lamento|desculp|sinto muito|dispiace|spiacente|spijt me|ledsen"
    r"|beklager|pahoillani|przepraszam|przykro mi|omlouvám|pare rău|sajnálom|üzgünüm|maaf|xin lỗi|извини|прости|вибач"
    r"|λυπάμαι)|申し訳|すみません|抱歉|对不起|對不起|죄송|ขออภัย|ขอโทษ|क्षमा|माफ|खेद|آسف|عذر|متأسف|מצטער",
    re.I,
)
_TASK_PATTERN = re.compile(
    r"\b(?:helfen|behilflich|anfrage|zusammenfass|aider|demande|résumer|ayudar|solicitud|resumir|ajudar|aiutar"
    r"|richiesta|riassumere|helpen|verzoek|hjälpa|hjælpe|hjelpe|auttaa|pomóc|pomoci|ajuta|segíteni|yardımcı|membantu"
    r"|giúp|помочь|запрос|допомогти|βοηθήσω)|ご依頼|お手伝い|お応え|要約|协助|協助|该请求|这个请求|总结|도와|요약|المساعدة",
    re.I,
)


def parse_completion(completion: str, text: str, keep_markdown: bool = False) -> Reply:
    """Returns the summary of `text` in `completion`, without reasoning, JSON, Markdown, preamble or quotes."""
    summary = _strip_reasoning(completion, text)
    if match := _JSON_PATTERN.fullmatch(summary):
        with suppress(msgspec.DecodeError, KeyError):
            value = msgspec.json.decode(match[1])[SUMMARY_KEY]
            summary = value.strip() if isinstance(value, str) else ""
    summary = _strip_delimiters(summary)
    if not keep_markdown:
        summary = strip_markdown(summary, text)
    summary = _strip_delimiters(_strip_preamble(summary, text))
    if not summary:
        return Reply("", EMPTY)
    return Reply("", REFUSED) if _is_refusal(summary, text) else Reply(summary)


def _strip_reasoning(completion: str, text: str) -> str:
    """Returns "" if the reasoning is unterminated."""
    ends = [match.end() for match in _REASONING_END_PATTERN.finditer(completion) if match[0] not in text]
    answer = completion[max(ends, default=0) :].strip()
    if (match := _REASONING_START_PATTERN.match(answer)) and match[0] not in text:
        return ""
    return _CONTROL_TOKEN_PATTERN.sub(lambda token: token[0] if token[0] in text else "", answer).strip()


def _strip_delimiters(summary: str) -> str:
    match = _ENCLOSED_PATTERN.fullmatch(summary)
    return match[match.lastindex or 0].strip() if match else summary


def _strip_preamble(summary: str, text: str) -> str:
    """Removes a leading clause that names the summary and ends with a colon, or a heading that only names it."""
    if not (match := _PREAMBLE_PATTERN.match(summary)):
        return summary
    clause = match[1].strip(" \xa0*#")
    if not (noun := _SUMMARY_NOUN_PATTERN.search(clause)):
        return summary
    has_colon = summary[match.end(1)] != "\n"
    is_content = noun[0].casefold() in text.casefold() and not _ANNOUNCEMENT_PATTERN.search(clause)
    # A two-word clause such as "Summary judgment" or "Misleading title" is a topic.
    is_topic = len(clause.split()) == 2 and clause.isascii() and (noun["title"] or not clause.endswith(noun[0]))
    if clause == noun[0] or (has_colon and not is_content and not is_topic):
        return summary[match.end() :].lstrip("* ")
    return summary


def _is_refusal(summary: str, text: str) -> bool:
    if summary in text:
        return False
    if _ENGLISH_REFUSAL_PATTERN.match(summary):
        return True
    if not _INABILITY_PATTERN.search(summary):
        return False
    apologies = _APOLOGY_PATTERN.findall(summary)
    task_words = _TASK_PATTERN.findall(summary)
    return bool(apologies and task_words) or any(
        word.casefold() not in text.casefold() for word in apologies + task_words
    )
