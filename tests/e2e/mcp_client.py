"""The official SDK's client, in the mode that is its argument, on a project with one `file`."""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters


async def main():
    server = StdioServerParameters(
        command="sandkeep", args=["mcp"], env=dict(os.environ)
    )
    async with Client(server, mode=sys.argv[1]) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result
            return result.content[0].text

        print(*[tool.name for tool in (await client.list_tools()).tools])
        assert "hello" in await call(
            "run", command=["sh", "-c", "echo new > file; echo hello"]
        )
        assert Path("file").read_text() == "new\n"
        assert "-old\n+new\n" in await call("diff")
        assert "M file" in await call("undo")


asyncio.run(main())
