"""The checkable task of the GRPO benchmark and of its preset: read a short record, and answer with one value alone.

The names and templates are model-written. Held-out rows use people, cities and goods that no training row has.
"""

import json
import random
import sys
from pathlib import Path

INSTRUCTION = "Answer with one word or number."
_PEOPLE = (
    "Maria Omar Lena Victor Priya Hugo Nadia Felix Chloe Daniel Ingrid Marco Sofia Peter Amara Lucas Helen Oscar "
    "Rosa Ivan Tara Samuel Irene Diego",
    "Yusuf Clara Anton Mei Gordon Elena Rafael Nora",
)
_CITIES = (
    "Lisbon Oslo Cairo Denver Kyoto Dublin Nairobi Lima Vienna Perth Seattle Madrid Prague Boston Mumbai Geneva "
    "Toronto Athens Manila Warsaw",
    "Helsinki Santiago Glasgow Hanoi Zurich Austin Naples Accra",
)
_GOODS = (
    "lamps chairs kettles ropes maps boots clocks mirrors blankets helmets baskets candles pencils ladders",
    "pillows hammers teapots jackets buckets violins",
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_RECORDS = (
    "On {day}, {person} sent {count} {goods} to {city}.",
    "{person} shipped {count} {goods} to {city} on {day}.",
    "A parcel of {count} {goods} went to {city} on {day}. {person} sent it.",
    "{city} was sent {count} {goods} by {person} on {day}.",
)
_QUESTIONS = {
    "person": "Who sent them?",
    "city": "Which city were they sent to?",
    "day": "On which day were they sent?",
    "count": "How many were sent?",
}


def rows(count: int, held_out: bool) -> list[dict[str, str]]:
    draw, found = random.Random(int(held_out)), dict[str, str]()
    people, cities, goods = (each[held_out].split() for each in (_PEOPLE, _CITIES, _GOODS))
    while len(found) < count:
        values = {"person": people, "city": cities, "goods": goods, "day": _DAYS, "count": range(2, 100)}
        record = {name: str(draw.choice(choices)) for name, choices in values.items()}
        asked = draw.choice(list(_QUESTIONS))
        prompt = f"{draw.choice(_RECORDS).format(**record)} {_QUESTIONS[asked]} {INSTRUCTION}"
        found[prompt] = record[asked]
    return [{"prompt": prompt, "answer": answer} for prompt, answer in found.items()]


def write(file: Path, count: int, held_out: bool = False) -> Path:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows(count, held_out)))
    return file


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]))
