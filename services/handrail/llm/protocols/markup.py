"""Recognises a tool call that was left in the text of a reply.

Such a call is never run, because the model may only be quoting a user or a tool's result.
"""

import re
from collections.abc import Container, Mapping
from itertools import chain

from handrail.util.json import Json, JsonObject, as_text

# The patterns below use these abbreviations. %tool% matches only an offered tool, and %argument%
# only a parameter of that tool. A space matches any white space, or none.
_ABBREVIATIONS = {
    "%tool%": r"(?<![\w-])(?:functions?\.|tools?\.|default_api\.)?(?P<tool>[\w-]{1,64}+)",
    "%argument%": r"(?P<argument>[\w-]{1,64}+)",
    "%tag%": r"(?:\w{1,20}[:_])?(?i:tool_?calls?|function_?calls?|tool_use|tool_code|mcp_tool)",
    "%named%": r"""["'](?:_?name|tool|tool_name|function|function_name|recipient_name)["'] : """,
    "%action%": r"""["'](?:action|command|method|operation|call)["'] : """,
    "%label%": r"(?i:(?:tool|function)(?:[\x20_](?:name|call))?|name|action)",
    "%given%": r"(?:arguments|parameters|args|params|input|tool_input|tool_args|action_input)",
    "%other%": r"""(?:["']\w++["'] : ["'][^"\n]{0,300}?["'] , ){0,2}""",
    " ": r"\s*+",
}
_MARKUPS = {
    "Hermes, Qwen, GLM and other tags": (
        r"(?<!`)<%tag%> (?:[{\[<]|```|[\w.-]++(?:[({<\n]|\Z)|\Z)",
        r"<%tag%> %tool%",
        r"<(?:%tag%|tool|function|(?:\w{1,20}:)?invoke)\s++(?:name|id|tool)=",
        r"[}\])>] </%tag%>",
        r"<function=[\w.-]",
        r"</arg_key> <arg_value>",
        r"<(?:tool_name|name|tool|function)> %tool% </\w++> <%given%>",
        r"<%tool%(?:> <|\s++)%argument%[>=]",
    ),
    "Llama, DeepSeek, Kimi, Gemma and other special tokens": (
        r"(?<!`)<[|｜] (?i:tool|function|python_(?:tag|start)|action|start_action|DSML|call)",
        r"<start_function_call>|✿FUNCTION✿|\bfunctools\[",
        r"\bfunctions\.%tool%:\d",
    ),
    "Mistral": (r"(?<!`)\[(?:TOOL_CALLS?|TOOL_REQUEST)\]", r"%tool%\[ARGS\]"),
    "gpt-oss": (r"to=functions\.\w", r"\bto=%tool% (?:json|code|[{<])"),
    "a name before its arguments": (
        r"%tool%\{",
        r"""(?:^[\t\x20]*+|[.:>\]] )%tool% (?:```(?:json)? )?\{ ["'}]""",
        r"^[\t\x20/]*+%tool%\x20++(?:--)?%argument%=",
        r"(?i:\[(?:tool[\s_]call|calling\stool|called\stool)):? %tool%",
    ),
    "Python and JavaScript": (
        r"```(?:tool_code|tool_call|tool_use|function_call)",
        r"(?:\[|\bprint\(|=|\bawait) %tool%\( (?:\w++ =|[\"'{)])",
        r"^[\t\x20]*+%tool%\((?: \w++ =| \{|(?![a-z\x20]++\) \w)[^\n]*\)[;\t\r\x20]*+$)",
        r"%tool%\( (?:\w++ =|[\"'{])[^\n()]*+\)`? \Z",
    ),
    "ReAct": (
        r"^[*#\x20]{0,8}Action\sInput\**:",
        r"\bAction\**:[*`\s]*+%tool%(?:`? (?:\{|Action\sInput|Observation:)|[\[(])",
        # `Action: <tool>` with no arguments counts only as the whole text, or after a `Thought:`,
        # because an ordinary answer may end by recommending an action.
        r"\A(?:(?>(?s:.*?)\bThought\**:)(?s:.*)\bAction\**|Action):[*`\s]*+%tool%`? \Z",
    ),
    "YAML and labelled lines": (
        r"""\b%label%\**+:[*`"'\s]*+%tool%[*`"',\s-]++(?i:(?:tool\x20)?%given%)\**+:""",
    ),
    "JSON": (
        r"""["'](?:tool_calls|function_call|functionCall)["'] : \[? \{""",
        r"""%named%["'][\w.-]++["'] , ["']arguments["'] : (?:\{|"\{)""",
        r"""(?:%named%|%action%)["']%tool%["'] , %other%["']%given%["']""",
        r"""(?:\}"?|null) , %other%%named%["']%tool%["']""",
        r"""\{ %named%["']%tool%["'] (?:\} \]? (?:```)?|,)? \Z""",
        r"""(?:\{ %named%|%action%)["']%tool%["'] , ["']%argument%["']""",
        r"""["']%argument%["'] : (?:"[^"\n]*+"|[\w.-]++) , %action%["']%tool%["']""",
        # The tool's name is the key, in an object that is not the value of another key.
        r"""(?<!["']:)(?<!["']:\x20)\{ ["']%tool%["'] : \{ """
        r"""(?:\}|["'](?:%given%|%argument%)["'])""",
    ),
}
_CALL_KEYS = frozenset(
    ("name", "tool", "tool_name", "function", "action", "tool_calls", "function_call")
)


def _compile(pattern: str) -> re.Pattern[str]:
    for abbreviation, expansion in _ABBREVIATIONS.items():
        pattern = pattern.replace(abbreviation, expansion)
    return re.compile(pattern, re.ASCII | re.MULTILINE)


_PATTERNS = {name: [*map(_compile, patterns)] for name, patterns in _MARKUPS.items()}
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)|<code>[\t\r ]*+\n.*?(?:</code>|\Z)", re.DOTALL)
_CALL_IN_CODE = _compile(r"(?<!def\x20)%tool%\((?!s\))")


def has_call(text: str, tools: Mapping[str, Container[str]], only: str | None = None) -> bool:
    """Returns True if the text contains a call in any known markup, or in the one named `only`.

    `tools` maps each tool's name to the names of its parameters.
    """
    names_a_tool = any(name in text for name in tools)  # If not, many patterns can be skipped.
    for pattern in _PATTERNS[only] if only else chain(*_PATTERNS.values()):
        if "tool" in pattern.groupindex and not names_a_tool:
            continue
        for match in pattern.finditer(text):
            groups = match.groupdict()
            tool, argument = groups.get("tool"), groups.get("argument")
            if tool is None or (tool in tools and (argument is None or argument in tools[tool])):
                return True
    blocks = _CODE_BLOCK.findall(text) if names_a_tool and not only else ()
    return any(tool in tools for block in blocks for tool in _CALL_IN_CODE.findall(block))


def is_call(answer: Json, schema: JsonObject, tools: Mapping[str, Container[str]]) -> bool:
    """Returns True if a typed answer is really a tool call, and not what its schema asks for."""
    first = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(first, str):
        return has_call(first, tools)
    keys = _CALL_KEYS.union(tools).intersection(first) if isinstance(first, dict) else ()
    has_key_outside_schema = any(f'"{key}"' not in as_text(schema) for key in keys)
    return has_key_outside_schema and has_call(as_text(answer), tools, only="JSON")
