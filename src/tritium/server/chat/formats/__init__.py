"""How a model writes its reasoning and its tool calls, and the parser and the grammars that follow from that."""
