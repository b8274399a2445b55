"""Warnings that a process gives only once."""

import logging

_given: dict[str, object] = {}


def warn_once(topic: str, message: str) -> None:
    mine = object()
    if _given.setdefault(topic, mine) is mine:
        logging.getLogger("tuner").warning("%s", message)


def reset() -> None:
    _given.clear()
