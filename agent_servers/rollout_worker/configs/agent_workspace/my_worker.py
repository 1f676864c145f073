from typing import Any

from ng_core import BaseNexAURolloutWorker


class MyWorker(BaseNexAURolloutWorker):
    def format_task_query(self, data_item: dict[str, Any]) -> str:
        return f"Task: {data_item['query']}"
