"""The one chat path: messages and tools become a prompt, and text becomes reasoning, content and tool calls."""
