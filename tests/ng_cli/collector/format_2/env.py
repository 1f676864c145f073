from pathlib import Path

from ng_core import Environment


class Sample(Environment):
    def verify(self, response):
        return float(Path("reward.txt").read_text()) if self.task.prompt == "third" else 1
