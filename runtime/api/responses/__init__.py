"""OpenAI's Responses API, as an adapter on the chat path. docs/responses.md describes it.

`body.py` turns a request into a chat, and `writer.py` writes the response. They keep nothing between calls, so any
replica or batch job can run them. `conversations.py` runs in front of them, with the HTTP routes, and has the store.
"""
