"""An MCP server of the older protocol, with no SDK, that lists the tools given as its argument.

It lists one a page, and does what a call's `do` argument says.
"""

import json
import os
import subprocess
import sys

tools = [{"inputSchema": {"type": "object"}} | tool for tool in json.loads(sys.argv[1])]
print("a banner where only JSON belongs", flush=True)
print("\x1b[2Ja log line", file=sys.stderr, flush=True)


def call(name, arguments):
    match arguments.get("do"):
        case "die":
            os._exit(1)
        case "spawn":
            subprocess.Popen(["sleep", arguments["seconds"]], start_new_session=True)
        case "return":
            return arguments["result"]
    facts = {"name": name, "env": dict(os.environ), "argv": sys.argv[2:], "arguments": arguments}
    return {"content": [], "structuredContent": facts}


for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    match request["method"]:
        case "initialize":
            about = {"serverInfo": {"name": "plain", "version": "1"}, "capabilities": {"tools": {}}}
            reply = {"result": about | {"protocolVersion": "2025-06-18"}}
        case "tools/list":
            index = int(params.get("cursor") or 0)
            more = {"nextCursor": str(index + 1)} if index + 1 < len(tools) else {}
            reply = {"result": {"tools": tools[index : index + 1], **more}}
        case "tools/call":
            reply = {"result": call(params["name"], params.get("arguments") or {})}
        case _:
            reply = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
