"""An MCP server's tools, for `tools: [examples/agents/mcp_tools.py:TOOLS]`. It needs `pip install "mcp>=2"`.

Set $MCP_URL to the server's address, such as http://127.0.0.1:8000/mcp.
"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mcp import Client

URL = os.environ["MCP_URL"]


def as_function(tool: Any) -> Any:
    async def call(**arguments: Any) -> list[dict[str, Any]]:
        async with Client(URL) as client:
            result = await client.call_tool(tool.name, arguments)
        if result.is_error:
            raise RuntimeError(" ".join(block.text for block in result.content if block.type == "text"))
        return [as_part(block) for block in result.content]

    call.json_schema = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return call


def as_part(block: Any) -> dict[str, Any]:
    if block.type in ("image", "audio"):
        return {"type": block.type, block.type: f"data:{block.mime_type};base64,{block.data}"}
    return {"type": "text", "text": block.text if block.type == "text" else block.model_dump_json()}


async def listed() -> list[Any]:
    async with Client(URL) as client:
        return (await client.list_tools()).tools


with ThreadPoolExecutor() as pool:  # a notebook's own thread is running an event loop already
    TOOLS = [as_function(tool) for tool in pool.submit(asyncio.run, listed()).result()]
