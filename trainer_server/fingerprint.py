"""What decides a run's results: the servers that the trainer reaches, and the data of its sources."""

from ng_core.client.directory import ServerInstance, reached_from
from ng_core.fingerprint import Fingerprint
from ng_core.server.base import Context
from trainer_server.data.examples import Examples
from trainer_server.data.sources import TaskSource


def reached_servers(context: Context) -> list[ServerInstance]:
    instances = context.directory.instances
    reached = reached_from(context.key, instances)
    return [instance for instance in instances if instance.process_name in reached]


def run_fingerprint(context: Context, sources: dict[str, TaskSource], examples: Examples | None) -> Fingerprint:
    parts = {f"{server.process_name}.": server.fingerprint for server in reached_servers(context)}
    if examples:
        parts["examples."] = examples.fingerprint()
    else:
        parts |= {f"sources.{name}.": source.fingerprint() for name, source in sources.items()}
    return Fingerprint.of_parts(parts, context.scrub)
