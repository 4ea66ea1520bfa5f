"""A server that costs next to nothing, and streams `max_tokens` events at a GPU's pace: paced_engine.py PORT"""

import asyncio
import json
import re
import sys
from contextlib import suppress

TOKEN_SECONDS = 0.01
EVENT = b"data: %s\n\n" % json.dumps({"id": "x" * 40, "choices": [{"text": " 17", "finish_reason": None}]}).encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    clock = asyncio.get_running_loop().time
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            tokens = re.search(
                rb'"max_tokens": (\d+)', (await reader.readexactly(int(length[1]) if length else 0))[:200]
            )
            if not tokens:
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")
                continue
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
            began = clock()
            for number in range(1, int(tokens[1]) + 1):
                await asyncio.sleep(began + number * TOKEN_SECONDS - clock())
                writer.write(_chunk(EVENT))
            writer.write(_chunk(b"data: [DONE]\n\n") + _chunk(b""))
    writer.close()


async def main(port: int) -> None:
    await (await asyncio.start_server(_serve, "127.0.0.1", port, backlog=1024)).serve_forever()


asyncio.run(main(int(sys.argv[1])))
