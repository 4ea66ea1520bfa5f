"""Makes a line of a log safe and short enough to show."""

import re

LONGEST_QUOTE = 300
LEAD_IN = 80
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|secret|private|auth)[_-]?keys?)"
_VALUE = r"""(?:\[[^\]]{0,2000}\]|"[^"]{0,2000}"|'[^']{0,2000}'|[^\s,;&)]+)"""
# The first group of each is kept.
_SECRETS = [
    r"(://)[^\s/]{1,2000}(?=@)",
    r"(://)[^\s/:@]{1,200}:(?!\d{1,5}/)[^\s@]{1,500}(?=@)",
    r"""(?i)(\bbearer |authorization["']?[:=] ?["']?(?:basic |token )?(?!bearer))[\w.~+/=-]{6,}""",
    rf"""(?i)((?:{_SECRET_NAME}|[_-]key)["']?(?: ?= ?|: ?)){_VALUE}""",
    rf"""(?i)(--[\w-]{{0,30}}{_SECRET_NAME}(?:["'],)? ){_VALUE}""",
    r"""(?i)(["']key["']: ?["']|[?&][\w-]{0,20}(?:signature|sig|key|policy)=)[^\s&"']+""",
    r"\b(hf_|api_org_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}",
    r"\b(sk-|github_pat_|glpat-|nvapi-|xox[abps]-|pypi-)[\w-]{16,}",
    # Base64 of JSON: a JWT, or MII's --model-config, which can hold a hub token.
    r"\b()eyJ[\w+/=.-]{16,}",
]
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def mask(text: str) -> str:
    for secret in _SECRETS:
        text = re.sub(secret, r"\1***", text)
    return text


def quote(line: str, focus: int) -> str:
    """Masks before it shortens, since half a secret is no longer recognised. The part from `focus` on is kept."""
    line = _UNPRINTABLE.sub(" ", line)
    masked = mask(line)
    start = max(0, min(len(mask(line[:focus])) - LEAD_IN, len(masked) - LONGEST_QUOTE))
    end = start + LONGEST_QUOTE
    return ("..." if start else "") + masked[start:end].strip() + ("..." if end < len(masked) else "")
