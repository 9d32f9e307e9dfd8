"""Separates a model's reasoning from its reply, where the server has left both in the text."""

import re
from itertools import islice

OPEN, CLOSE = "<think>", "</think>"
_HEADER = r"(?:<\|start\|>assistant)?<\|channel\|>"  # gpt-oss begins each message with this.
# These pairs of patterns match the tags around reasoning in models that do not use `<think>`.
_TAGS = (
    (
        r"<(?:thinking|thought|reasoning|seed:think)>",
        r"</(?:thinking|thought|reasoning|seed:think)>",
    ),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|(?:begin_of_thought|START_THINKING)\|>", r"<\|(?:end_of_thought|END_THINKING)\|>"),
    (rf"{_HEADER}(?:analysis|commentary)<\|message\|>", rf"<\|end\|>|(?={_HEADER}final)"),
    # This is what remains of gpt-oss's channels when the server removes special tokens.
    (r"analysis(?=(?:We|The|User|I|Need|Let)\b)", "assistantfinal"),
)
_BLOCKS = [re.compile(rf"\s*+(?:{start}).*?(?:{end}|\Z)\s*+", re.DOTALL) for start, end in _TAGS]
_FINAL_CHANNEL = re.compile(
    rf"\s*+{_HEADER}final<\|message\|>(.*?)(?:<\|(?:return|end)\|>|\Z)", re.DOTALL
)
# This matches text that has only special tokens, white space and zero-width characters.
_NO_WORDS = re.compile(
    r"(?:<\|(?:im_)?start\|>assistant|<[|｜][\w▁]{1,40}[|｜]>|</?s>|<(?:eos|bos|pad|unk|end_of_turn)>"
    r"|[\s\x00\u200b-\u200f\u2060\ufeff])*+"
)
_MAX_BLOCKS = 20
_MAX_MENTIONS = 20  # The search is bounded, because a stream's text is rescanned at every token.
# These match the text around a tag that is merely mentioned, in a sentence, a quotation or a word.
_BEFORE_MENTION = re.compile(r"""(?:[^\s.!?。！？][ \t]+|[`"'“‘「(（]|[:：]\s*)\Z""")
_AFTER_MENTION = re.compile(r"""[ \t]+[a-z]|[`'”’」)）.,;:!?，。]|"(?!\w)""")
_INSIDE_WORD = re.compile(rf"\w{CLOSE}[a-z\u4e00-\u9fff]")


def without_reasoning(text: str) -> str:
    """Returns the reply, or "" if there is none. A tag that the reply only mentions stays in it."""
    if _after_block(text) is None:
        # Look for a closing tag alone, because some chat templates put `<think>` in the prompt.
        end = _end_of_reasoning(text)
        text = text if _is_inside_reply(text[:end]) else text[end:]
    for _ in range(_MAX_BLOCKS):
        if (rest := _after_block(text)) is None:
            reply = final[1] if (final := _FINAL_CHANNEL.match(text)) else text
            return "" if _NO_WORDS.fullmatch(reply) or _ends_in_reasoning(reply) else reply
        text = rest
    return ""


def _after_block(text: str) -> str | None:
    """Returns what follows the reasoning that opens the text, or None if none does."""
    if text.lstrip().startswith(OPEN):
        thought, _, reply = text.partition(CLOSE)
        # The model may write about `</think>` inside its reasoning. If the first closing tag looks
        # like that, end the reasoning at a later one on a line of its own.
        if _end_of_reasoning(text) != len(thought) + len(CLOSE) and f"\n{CLOSE}\n" in reply:
            return reply.partition(f"\n{CLOSE}\n")[2]
        return reply
    return next((text[found.end() :] for block in _BLOCKS if (found := block.match(text))), None)


def _ends_in_reasoning(text: str) -> bool:
    """Returns True if the model began to reason after some text, and never closed the tag."""
    before, tag, thought = text.rpartition(OPEN)
    if not (tag and thought.strip()) or CLOSE in thought:
        return False
    is_mention = _BEFORE_MENTION.search(before[-8:]) or _AFTER_MENTION.match(thought)
    return not (is_mention or before[-1:].isalnum() or _is_inside_reply(before))


def _end_of_reasoning(text: str) -> int:
    """Returns the index after the first closing tag that is not merely mentioned, or 0."""
    for tag in islice(re.finditer(CLOSE, text), _MAX_MENTIONS):
        start, end = tag.span()
        if not (
            _BEFORE_MENTION.search(text[max(start - 8, 0) : start])
            or _AFTER_MENTION.match(text, end)
            or _INSIDE_WORD.match(text, max(start - 1, 0))
        ):
            return end
    return 0


def _is_inside_reply(before: str) -> bool:
    """Returns True if a reasoning tag that follows `before` is just literal text in the reply.

    That is so inside JSON, a call or a code block, and if `before` already mentions `<think>`.
    """
    return (
        before.lstrip().startswith(("{", "[", '"'))
        or before.count("{") > before.count("}")
        or before.count("<tool_call>") > before.count("</tool_call>")
        or before.count("<|action_start|>") > before.count("<|action_end|>")
        or before.count("```") % 2 == 1
        or OPEN in before
    )
