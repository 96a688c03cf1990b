"""Writes a reply as content blocks, as far as its tokens allow."""

import json
from dataclasses import dataclass

from outlay.testing.prompt import BYTES_PER_TOKEN, TOOL_BLOCK_TOKENS, Prompt, tokens_in
from outlay.testing.script import Json, Reply


@dataclass(frozen=True)
class Block:
    whole: Json
    """The block as an unstreamed message holds it."""
    source: str
    """What its deltas add up to."""
    finished: bool = True


class Output:
    def __init__(self, reply: Reply, prompt: Prompt, room: int, call_prefix: str) -> None:
        self.blocks: list[Block] = []
        self.tokens = self.thinking_tokens = min(reply.thinking, room)
        self.truncated = reply.thinking > room
        self._room = room

        if self.thinking_tokens:
            signature = prompt.sign(self.thinking_tokens)
            thinking = {"type": "thinking", "thinking": "", "signature": signature}
            self.blocks.append(Block(thinking, signature))
        if text := self._fit(reply.text, 0):
            self.blocks.append(Block({"type": "text", "text": text}, text))
        for index, (name, arguments) in enumerate(reply.calls):
            source = json.dumps(dict(arguments), ensure_ascii=False, separators=(",", ":"))
            written = self._fit(source, TOOL_BLOCK_TOKENS + tokens_in(len(name)))
            if written:
                finished = written == source
                use = {"type": "tool_use", "id": f"{call_prefix}_{index}", "name": name}
                whole = use | {"input": dict(arguments) if finished else {}}
                self.blocks.append(Block(whole, written, finished))

    def _fit(self, text: str, framing: int) -> str:
        """Spend tokens on as much of the text as there is room for."""
        encoded = text.encode(errors="surrogatepass")
        needed, left = framing + tokens_in(len(encoded)), self._room - self.tokens
        if needed <= left:
            self.tokens += needed
            return text
        self.tokens, self.truncated = self._room, True
        return encoded[: int(max(0, left - framing) * BYTES_PER_TOKEN)].decode(errors="ignore")
