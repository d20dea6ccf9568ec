"""What the tests of agents' requests share: replies in Qwen3's format, and a way to read a prompt."""

import json

PATH_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def text_of(site, prompt):
    return site.service.input_processor.tokenizer.decode(prompt)


def listed_tools(site, prompt):
    """Return the functions that a prompt shows to the model, by their names."""
    lines = text_of(site, prompt).partition("<tools>\n")[2].partition("\n</tools>")[0].splitlines()
    functions = [json.loads(line)["function"] for line in lines]
    return {function["name"]: function for function in functions}
