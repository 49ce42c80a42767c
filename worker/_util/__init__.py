"""Small helpers that know nothing of chats."""
