/** Server-sent events, from bytes. */
import { StringDecoder } from "node:string_decoder";

import { type ErrorBody, NapboxError } from "./errors.js";
import type { StreamEvent } from "./results.js";
import { fromWire } from "./wire.js";

export interface Start {
  type: "start";
  id: string;
  input: string | null;
}

type Sent =
  | Start
  | Exclude<StreamEvent, { data: Uint8Array }>
  | { type: "stdout" | "stderr"; data: string; offset: number }
  | ({ type: "error" } & ErrorBody);

async function* lines(chunks: AsyncIterable<Buffer>): AsyncGenerator<string> {
  const decoder = new StringDecoder();
  let unfinished = "";
  for await (const chunk of chunks) {
    const parts = decoder.write(chunk).split("\n");
    parts[0] = unfinished + parts[0];
    unfinished = parts.pop() ?? "";
    yield* parts;
  }
}

export async function* decodeEvents(chunks: AsyncIterable<Buffer>): AsyncGenerator<Start | StreamEvent, void> {
  const text = { stdout: new StringDecoder(), stderr: new StringDecoder() };
  for await (const line of lines(chunks)) {
    if (!line.startsWith("data:")) continue;
    const event = fromWire(JSON.parse(line.slice("data:".length))) as Sent;
    if (event.type === "error") throw new NapboxError(event.code, event.message, event.fix);
    if ("data" in event) {
      const data = Buffer.from(event.data, "base64");
      yield { ...event, data, text: text[event.type].write(data) };
    } else {
      yield event;
    }
  }
}
