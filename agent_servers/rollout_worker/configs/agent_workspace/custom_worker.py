from typing import Any

from ng_core import BaseNexAURolloutWorker


class CustomWorker(BaseNexAURolloutWorker):
    def format_task_query(self, data_item: dict[str, Any]) -> str:
        return f"{data_item['query']} Reply with a number."
