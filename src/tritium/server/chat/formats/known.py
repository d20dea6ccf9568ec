"""Formats that have a name: the values of `tool_call_parser` and `reasoning_parser`, which are SGLang's.

A model needs none of them if its chat template shows how it writes. They add the variants that its family is known to
write as well, and serve templates that show nothing.
"""

# ruff: noqa: RUF001 (DeepSeek's and Step's tags have full-width bars)

from tritium.server.chat.formats.description import (
    CallFormat,
    KeywordArguments,
    ObjectArguments,
    ReplyFormat,
    Span,
    TaggedArguments,
)

_JSON = ObjectArguments()
_PYTHON = KeywordArguments()


def _repeated(start: str, head: str, arguments: ObjectArguments | TaggedArguments, end: str, gap: str) -> CallFormat:
    """Return the format of calls that each have the same `start` and `end`, with `gap` between them."""
    return CallFormat(start, head, arguments, end + gap + start, end)


def _in_section(section: Span, call: CallFormat) -> CallFormat:
    """Return the format of calls that stand together in a section."""
    return CallFormat(section.start + call.start, call.head, call.arguments, call.between, call.end + section.end)


def _json_object(start: str, end: str, member: str = "arguments", gap: str = "\n") -> CallFormat:
    """Return the format of calls that are each a JSON object between two texts."""
    return _repeated(start + '{"name": "', '{name}", "' + member + '": ', _JSON, "}" + end, gap)


def _tagged(start: str, end: str) -> TaggedArguments:
    """Return arguments whose tags do not tell their type."""
    return TaggedArguments(Span(start, end), Span(start, end))


def _invocations(prefix: str, arguments: ObjectArguments | TaggedArguments) -> CallFormat:
    """Return the format of `invoke` elements."""
    return _repeated(f'<{prefix}invoke name="', '{name}">\n', arguments, f"</{prefix}invoke>", "\n")


def _dsml(section_name: str) -> tuple[CallFormat, ...]:
    """Return DeepSeek's markup, in which arguments are tagged with their type, or else are JSON."""
    string, other = (
        Span(f'<｜DSML｜parameter name="{{key}}" string="{is_string}">', "</｜DSML｜parameter>\n")
        for is_string in ("true", "false")
    )
    section = Span(f"<｜DSML｜{section_name}>\n", f"\n</｜DSML｜{section_name}>")
    styles = (TaggedArguments(string, other), _JSON)
    return tuple(_in_section(section, _invocations("｜DSML｜", arguments)) for arguments in styles)


def _harmony_calls() -> tuple[CallFormat, ...]:
    """Return Harmony's calls. The recipient stands after or before the channel, and the content type is optional."""
    headers = [("<|channel|>commentary to=functions.", "{name} <|constrain|>json<|message|>")]
    for recipient in (" to=functions.", " to="):
        for content_type in (" {word}<|message|>", " <|constrain|>{word}<|message|>"):
            headers.append(("<|channel|>{word}" + recipient, "{name}" + content_type))
            headers.append((recipient, "{name}<|channel|>{word}" + content_type))
    return tuple(CallFormat(start, head, _JSON, None, "") for start, head in headers)


HARMONY = ReplyFormat(
    reasoning=Span("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    calls=_harmony_calls(),
    content_headers=(
        "<|channel|>final<|message|>",
        "<|channel|>{word}<|message|>",
        "<|channel|>{word} <|constrain|>{word}<|message|>",
    ),
    message_separators=("<|end|><|start|>assistant", "<|call|><|start|>assistant"),
    content_end="<|end|>",
)

_HERMES = _json_object("<tool_call>\n", "\n</tool_call>")
_QWEN_XML = _repeated(
    "<tool_call>\n<function=",
    "{name}>\n",
    _tagged("<parameter={key}>\n", "\n</parameter>\n"),
    "</function>\n</tool_call>",
    "\n",
)
_GLM_ARGUMENTS = _tagged("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n")
_GLM = _repeated("<tool_call>", "{name}\n", _GLM_ARGUMENTS, "</tool_call>", "\n")
_GLM_COMPACT = _repeated(
    "<tool_call>", "{name}", _tagged("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"), "</tool_call>", ""
)
_DEEPSEEK_SECTION = Span("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_DEEPSEEK_V3 = _repeated(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "{name}\n```json\n", _JSON, "\n```<｜tool▁call▁end｜>", "\n"
)
_DEEPSEEK_V31 = _repeated("<｜tool▁call▁begin｜>", "{name}<｜tool▁sep｜>", _JSON, "<｜tool▁call▁end｜>", "")
_KIMI = _repeated(
    "<|tool_call_begin|>functions.", "{name}:{index}<|tool_call_argument_begin|>", _JSON, "<|tool_call_end|>", ""
)
_MINIMAX = _invocations("", _tagged('<parameter name="{key}">', "</parameter>\n"))
_STEP3 = _repeated(
    '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="',
    '{name}">\n',
    _tagged('<steptml:parameter name="{key}">', "</steptml:parameter>\n"),
    "</steptml:invoke><｜tool_call_end｜>",
    "\n",
)
_HUNYUAN = _repeated("<tool_call>", "{name}<tool_sep>\n", _GLM_ARGUMENTS, "</tool_call>", "\n")
_MINICPM_VALUE = Span('<param name="{key}">', "</param>")
_MINICPM_ARGUMENTS = TaggedArguments(
    _MINICPM_VALUE, _MINICPM_VALUE, verbatim=Span('<param name="{key}"><![CDATA[', "]]></param>")
)
_PYTHONIC = CallFormat("[", "{name}(", _PYTHON, "), ", ")]")
_COHERE_CALL = '{"tool_call_id": "{index}", "tool_name": "'

CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "qwen": (_HERMES, _QWEN_XML),
    "qwen3_coder": (_QWEN_XML, _HERMES),
    "glm45": (_GLM,),
    "glm47": (_GLM_COMPACT,),
    "llama3": (
        CallFormat('{"name": "', '{name}", "parameters": ', _JSON, None, "}"),
        CallFormat('<|python_tag|>{"name": "', '{name}", "parameters": ', _JSON, None, "}"),
    ),
    "pythonic": (_PYTHONIC, _in_section(Span("<|python_start|>", "<|python_end|>"), _PYTHONIC)),
    "mistral": (
        CallFormat('[TOOL_CALLS][{"name": "', '{name}", "arguments": ', _JSON, '}, {"name": "', "}]"),
        _repeated("[TOOL_CALLS]", "{name}[ARGS]", _JSON, "", ""),
        _repeated("[TOOL_CALLS]", "{name}[CALL_ID]{word}[ARGS]", _JSON, "", ""),
        _repeated("[TOOL_CALLS]", "{name}", _JSON, "", ""),
    ),
    "gpt-oss": HARMONY.calls,
    "deepseekv3": (_in_section(_DEEPSEEK_SECTION, _DEEPSEEK_V3),),
    "deepseekv31": (_in_section(_DEEPSEEK_SECTION, _DEEPSEEK_V31),),
    "deepseekv32": _dsml("function_calls"),
    "deepseekv4": _dsml("tool_calls"),
    "kimi_k2": (_in_section(Span("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"), _KIMI),),
    "minimax-m2": (_in_section(Span("<minimax:tool_call>\n", "\n</minimax:tool_call>"), _MINIMAX),),
    "gemma4": (_repeated("<|tool_call>call:", "{name}", ObjectArguments('<|"|>', ",", ":", True), "<tool_call|>", ""),),
    "lfm2": (_in_section(Span("<|tool_call_start|>", "<|tool_call_end|>"), _PYTHONIC),),
    "step3": (_in_section(Span("<｜tool_calls_begin｜>\n", "\n<｜tool_calls_end｜>"), _STEP3),),
    "hunyuan": (_in_section(Span("<tool_calls>\n", "\n</tool_calls>"), _HUNYUAN),),
    "minicpm5": (_repeated('<function name="', '{name}">', _MINICPM_ARGUMENTS, "</function>", "\n"),),
    "interns1": (_json_object("<|action_start|> <|plugin|>\n", "<|action_end|>", "parameters"),),
    "apertus2509": (CallFormat('<|tools_prefix|>[{"', '{name}": ', _JSON, '}, {"', "}]<|tools_suffix|>"),),
    "cohere_command4": (
        CallFormat(
            "<|START_ACTION|>[\n    " + _COHERE_CALL,
            '{name}", "parameters": ',
            _JSON,
            "},\n    " + _COHERE_CALL,
            "}\n]<|END_ACTION|>",
        ),
    ),
    "gigachat3": (
        _json_object("<|function_call|>", "", gap=""),
        _json_object("<|message_sep|>\n\nfunction call<|role_sep|>\n", "", gap=""),
    ),
}
CALL_FORMATS |= dict.fromkeys(("qwen25", "hermes", "trinity"), CALL_FORMATS["qwen"])
CALL_FORMATS |= dict.fromkeys(("mimo", "step3p5"), CALL_FORMATS["qwen3_coder"])
CALL_FORMATS |= dict.fromkeys(("glm", "poolside_v1"), CALL_FORMATS["glm45"])

_THINK_PARSERS = (
    "qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "deepseek-v4", "glm45", "hunyuan", "interns1", "kimi_k2",
    "mimo", "minimax", "minimax-append-think", "nemotron_3", "poolside_v1", "step3", "step3p5",
)  # fmt: skip
REASONING_FORMATS: dict[str, Span | None] = {
    **dict.fromkeys(_THINK_PARSERS, Span("<think>", "</think>")),
    "mistral": Span("[THINK]", "[/THINK]"),
    "gpt-oss": HARMONY.reasoning,
    "gemma4": Span("<|channel>thought\n", "<channel|>"),
    "kimi": Span("◁think▷", "◁/think▷"),
    "apertus2509": Span("<|inner_prefix|>", "<|inner_suffix|>"),
    "cohere_command4": Span("<|START_THINKING|>", "<|END_THINKING|>"),
    "none": None,
}
