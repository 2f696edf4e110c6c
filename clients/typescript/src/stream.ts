import { NapboxError } from "./errors.js";
import { decodeEvents, type Start } from "./events.js";
import type { StreamEvent } from "./results.js";
import type { Call, Transport } from "./transport.js";

/** Starts on first use. Leaving the loop early, or disposing of it, kills the command unless it is detached. */
export class Stream implements AsyncIterable<StreamEvent>, AsyncDisposable {
  readonly #closing = new AbortController();
  readonly #signal: AbortSignal;
  readonly #events: AsyncGenerator<Start | StreamEvent, void>;
  #start: Promise<Start> | undefined;

  constructor(
    private readonly transport: Transport,
    // Kept because `AbortSignal.any` holds its sources weakly, and a collected timeout never fires.
    private readonly call: Call,
    /** Whether a stream that ends with no exit was cut short. */
    private awaitsExit = true,
  ) {
    this.#signal = AbortSignal.any([this.#closing.signal, ...(call.signal ? [call.signal] : [])]);
    this.#events = decodeEvents(transport.chunks({ ...call, signal: this.#signal }));
  }

  /** Starts the command, if it has not started, and gives its id. */
  async id(): Promise<string> {
    return (await this.#begin()).id;
  }

  /** Writes to the standard input of a command with `openStdin`. */
  write(data: string | Uint8Array): Promise<void> {
    return this.#input({ content: data });
  }

  closeStdin(): Promise<void> {
    return this.#input({ query: { close: true } });
  }

  resize(rows: number, columns: number): Promise<void> {
    return this.#input({ query: { rows, columns } });
  }

  /** Disconnects. A loop that is reading it ends quietly. */
  async close(): Promise<void> {
    this.#closing.abort();
    await this.#events.return();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<StreamEvent, void> {
    try {
      await this.#begin();
      for await (const event of this.#events) {
        if (event.type === "exit") this.awaitsExit = false;
        if (event.type !== "start") yield event;
      }
      if (this.awaitsExit) throw new NapboxError("connection_failed", "the stream ended before the command did");
    } catch (error) {
      if (!this.#closing.signal.aborted) throw error;
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #begin(): Promise<Start> {
    return (this.#start ??= this.#events.next().then(({ value }) => {
      if (value?.type !== "start") throw new NapboxError("connection_failed", "the stream ended before it started");
      return value;
    }));
  }

  async #input(call: Pick<Call, "content" | "query">): Promise<void> {
    const { input } = await this.#begin();
    if (!input) throw new NapboxError("invalid_input", "this stream takes no input", "pass openStdin: true");
    await this.transport.call({ method: "POST", path: ["inputs", input], signal: this.#signal, ...call });
  }
}
