"""An environment of two turns, in which the model must ask for a code, and then give it."""

import random
import re


class Safe:
    def reset(self, seed: int) -> str:
        self.code = str(random.Random(seed).randrange(10, 100))
        self.has_looked = False
        return "A safe's code is on a note. Write the word look to read the note."

    def step(self, text: str) -> tuple[str | None, float, bool]:
        """Return what the model sees next, its reward, and whether the episode is done."""
        if self.has_looked:
            return None, float(re.findall(r"\d+", text) == [self.code]), True
        if "look" not in text.lower():
            return None, 0.0, True
        self.has_looked = True
        return f"The note says {self.code}. What is the code?", 0.2, False
