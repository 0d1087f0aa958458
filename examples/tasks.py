"""Writes a small task with checkable answers: train.jsonl, and test.jsonl with other questions.

python examples/tasks.py dates|tickets|orders RECORDS
"""

import calendar
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

TESTS = 50
QUEUES = {
    "B2": ["was charged twice for", "need an invoice for", "want a refund for"],
    "D7": ["am still waiting for", "cannot track", "gave the wrong address for"],
    "R4": ["found a crack in", "cannot switch on", "hear a rattle in"],
}
THINGS = ["lamp", "kettle", "radio", "heater", "printer", "fan", "clock", "drill", "mixer", "piano"]
COLOURS = ["red", "green", "blue", "black", "white", "grey"]
TOWNS = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Porto", "Turin", "Osaka"]


def dates(draw: random.Random) -> tuple[str, str]:
    year, month, day = draw.randint(1950, 2049), draw.randint(1, 12), draw.randint(1, 28)
    return f"Stamp {day} {calendar.month_name[month]} {year}", f"{year}/{month:02}/{day:02}"


def tickets(draw: random.Random) -> tuple[str, str]:
    queue, thing = draw.choice(list(QUEUES)), f"{draw.choice(COLOURS)} {draw.choice(THINGS)}"
    opening = draw.choice(["Hello,", "Sorry, but", "Help!"])
    return f"{opening} I {draw.choice(QUEUES[queue])} my {thing}.", f"Queue {queue}"


def orders(draw: random.Random) -> tuple[str, str]:
    count, thing, town = draw.randint(2, 99), draw.choice(THINGS), draw.choice(TOWNS)
    forms = [f"Send {count} {thing}s to {town}.", f"Our shop in {town} needs {count} {thing}s."]
    return draw.choice(forms), json.dumps({"item": thing, "count": count, "to": town})


def write(task: Callable[[random.Random], tuple[str, str]], records: int) -> None:
    draw = random.Random(0)
    pairs = list(dict(task(draw) for _ in range(20 * (records + TESTS))).items())
    for name, some in (("test", pairs[:TESTS]), ("train", pairs[TESTS : TESTS + records])):
        lines = (
            json.dumps({"prompt": asked, "completion": answer}) + "\n" for asked, answer in some
        )
        Path(f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    write({"dates": dates, "tickets": tickets, "orders": orders}[sys.argv[1]], int(sys.argv[2]))
