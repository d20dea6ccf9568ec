"""The HTTP server: OpenAI's, Anthropic's and SGLang's routes over one engine."""
