"""The frontend: it turns text, chats and media into requests, and tokens back into results."""
