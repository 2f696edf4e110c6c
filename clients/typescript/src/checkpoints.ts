import { readLocal, saveLocal } from "./local-files.js";
import type { Abortable } from "./options.js";
import type { Checkpoint } from "./results.js";
import type { Transport } from "./transport.js";

/** Saved sandboxes. A sandbox's `checkpoint` makes one, and `create({ from })` starts from one. */
export class Checkpoints {
  constructor(private readonly transport: Transport) {}

  list({ signal }: Abortable = {}): Promise<Checkpoint[]> {
    return this.transport.call({ method: "GET", path: ["checkpoints"], signal });
  }

  remove(tag: string, { signal }: Abortable = {}): Promise<void> {
    return this.transport.call({ method: "DELETE", path: ["checkpoints", tag], signal });
  }

  /** Writes it to one local archive. */
  export(tag: string, destination: string, { signal }: Abortable = {}): Promise<void> {
    const path = ["checkpoints", tag, "archive"];
    return saveLocal(destination, this.transport.chunks({ method: "GET", path, signal }));
  }

  /** Reads a local archive, under `tag` or else the archive's own. */
  import(source: string, { tag, signal }: Abortable & { tag?: string } = {}): Promise<Checkpoint> {
    const content = readLocal(source);
    return this.transport.call({ method: "POST", path: ["checkpoints"], query: { tag }, content, signal });
  }
}
