"""Write generated chats and pairs for a shop's assistant. Replace the two files with your own."""

import json
from pathlib import Path

ITEMS = (
    "bells, pumps, locks, lights, helmets, gloves, tyres, chains, pedals, saddles, baskets, mirrors, bottles, maps, "
    "brakes, spokes, tubes, racks, stands, jackets, shoes, bags, horns, grips, cables, patches, tools, caps, socks, oil"
)


def turns(*texts: str) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


with Path("chats.jsonl").open("w") as chats, Path("pairs.jsonl").open("w") as pairs:
    for item in ITEMS.split(", "):
        question, plain = f"Do you sell {item}?", f"Yes, we have {item}. Shall I put some aside?"
        print(json.dumps({"messages": turns(question, plain, "Yes, please.", "They are at the till.")}), file=chats)
        warm = f"Happily, we do! Shall I put some {item} aside?"
        print(json.dumps({"prompt": question, "chosen": warm, "rejected": plain}), file=pairs)
