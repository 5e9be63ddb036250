import sys

from mcp.server.mcpserver import MCPServer
from weather import forecast

server = MCPServer("weather", log_level="ERROR")
server.tool()(forecast)
server.run(sys.argv[1], port=int(sys.argv[2])) if sys.argv[1:] else server.run()
