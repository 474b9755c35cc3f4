"""Anthropic's Messages API, as an adapter on the chat path. docs/anthropic.md describes it."""
