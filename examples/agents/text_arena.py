"""A game of TextArena, for `environment: examples/agents/text_arena.py:Game`. It needs `pip install textarena`."""

import textarena


class Game:
    def reset(self, seed: int) -> str:
        self.game = textarena.make("GuessTheNumber-v0")
        self.game.reset(num_players=1, seed=seed)
        self.seen = ""
        return self._news()

    def step(self, text: str) -> tuple[str, float, bool]:
        is_done, _ = self.game.step(text)
        return ("", self.game.close()[0][0], True) if is_done else (self._news(), 0.0, False)

    def _news(self) -> str:
        """TextArena gives the whole game so far, of which the chat has the start already."""
        before, self.seen = self.seen, self.game.get_observation()[1]
        return self.seen.removeprefix(before)
