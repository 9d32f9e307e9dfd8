"""An MCP server over stdio. It is the worker's child, so its CPU counts as the worker's."""

from mcp.server.mcpserver import MCPServer


async def receipt(n: int, size: int) -> str:
    return f"receipt-{n} " + "x" * size


server = MCPServer("receipts", log_level="CRITICAL")
for name in ("mcp_read", "mcp_write"):
    server.add_tool(receipt, name)
server.run()
