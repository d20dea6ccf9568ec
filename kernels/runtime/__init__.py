"""How ops are declared, chosen and launched: the registry, dispatch, tuning tables and the interpreter."""
