"""Conversations: records -> messages -> the template's text -> masked tokens -> packed rows.

docs/chat.md is the manual.
"""
