"""One run of the tool loop, scored by the resources server."""

from agent_servers.tool_agent import ToolAgent


class SimpleAgent(ToolAgent):
    """All that it does, other agents build on: see `agent_servers/tool_loop.py`."""
