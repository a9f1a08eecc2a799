"""Turns records into messages, the template's text, masked tokens and then packed rows.

docs/chat.md is the manual.
"""
