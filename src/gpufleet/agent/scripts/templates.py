"""Lists the conversation templates of a stack's FastChat."""

from __future__ import annotations


def main() -> dict[str, list[str]]:
    from fastchat.conversation import conv_templates

    return {"names": sorted(conv_templates)}
