"""Chats: a conversation is rendered into a prompt, and the reply is split into reasoning, content and tool calls."""
