import type { Abortable } from "./options.js";
import type { Exit } from "./results.js";
import { Stream } from "./stream.js";
import type { Transport } from "./transport.js";

export interface LogOptions extends Abortable {
  /** How many bytes to skip. */
  offset?: number;
  /** Go on until the command ends. */
  follow?: boolean;
}

/** A detached command. It runs on whether or not anyone reads it. */
export class Command {
  readonly #path: string[];

  constructor(
    private readonly transport: Transport,
    sandbox: string,
    readonly id: string,
    /** What came up as it was started. */
    readonly warnings: readonly string[] = [],
  ) {
    this.#path = ["sandboxes", sandbox, "commands", id];
  }

  logs({ offset, follow, signal }: LogOptions = {}): Stream {
    const query = { offset, follow, encoding: "base64" };
    return new Stream(this.transport, { method: "GET", path: [...this.#path, "logs"], query, signal }, follow ?? false);
  }

  wait({ signal }: Abortable = {}): Promise<Exit> {
    return this.transport.call({ method: "GET", path: [...this.#path, "wait"], signal });
  }

  /** Sends a Linux signal to its whole tree. With none, it is killed and reported as cancelled. */
  kill(number?: number, { signal }: Abortable = {}): Promise<void> {
    return this.transport.call({ method: "POST", path: [...this.#path, "kill"], query: { signal: number }, signal });
  }
}
