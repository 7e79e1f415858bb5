"""Chats: their templates, their tools, and how a model marks its reasoning and its calls."""
