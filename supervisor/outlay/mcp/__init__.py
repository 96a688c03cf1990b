"""The tools of MCP servers. Connecting needs the `mcp` extra."""

from outlay.mcp.config import read_config
from outlay.mcp.servers import connect

__all__ = ["connect", "read_config"]
