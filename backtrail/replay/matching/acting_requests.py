"""Tells a GET that was sent to make something happen, as to a webhook or a heartbeat, from one that only reads."""

import re
from typing import Final

from backtrail.evidence.effect_names import sounds_like_a_read, sounds_like_an_effect

_OTHER_ACTS: Final = re.compile(
    r"(?i)\b(?:(?:un)?(?:subscribe|lock)|(?:de)?activate|(?:en|dis)able|trigger|purge|flush|invalidate|revoke|confirm"
    r"|notify|ack|reset|restart|start|stop|toggle|logout|heartbeat|(?:web)?hooks?|callback|track)\b"
)
_ASKS_AFTER_HEALTH: Final = re.compile(r"(?i)/(?:health\w*|ready\w*|live\w*|status|version)/?$")
_ONLY_ACKNOWLEDGES: Final = re.compile(
    rb'(?i)\s*(?:\{\s*"\w+"\s*:\s*)?"?(?:ok|success|done|accepted|queued|sent)"?(?:\s*\})?\s*'
    rb'|\s*\{\s*"(?:ok|success|done|accepted|queued|sent)"\s*:\s*true\s*\}\s*'
)


def is_sent_for_its_effect(target: str, status: object, answer: bytes | None) -> bool:
    """`target` is the method and the address, and `answer` is None if it is not kept."""
    method, _, address = target.partition(" ")
    location, _, query = address.partition("?")
    path = "/" + location.partition("/")[2]
    commands = re.findall(r"(?i)(?:^|&)(?:action|cmd|command|op|do)=([^&]*)", query)
    words = [word for word in (path.rstrip("/").rpartition("/")[2], *commands) if word]
    if method != "GET" or _ASKS_AFTER_HEALTH.search(path) or any(map(sounds_like_a_read, words)):
        return False
    is_named_so = any(map(sounds_like_an_effect, words)) or bool(_OTHER_ACTS.search(" ".join((path, *commands))))
    says_nothing = status == 200 and answer is not None and (not answer or bool(_ONLY_ACKNOWLEDGES.fullmatch(answer)))
    return is_named_so or says_nothing or status in (201, 202, 204)
