import { randomBytes } from "node:crypto";

import { Checkpoints } from "./checkpoints.js";
import type { Abortable, ClientOptions, CreateOptions, RunOptions } from "./options.js";
import type { Capability, Converged, Result, SandboxInfo } from "./results.js";
import { Sandbox } from "./sandbox.js";
import { Stream } from "./stream.js";
import { Transport } from "./transport.js";
import { runBody, toWire } from "./wire.js";

/** A client of the server at `url` or NAPBOX_HOST. With neither, it starts a private one on first use. */
export class Napbox implements AsyncDisposable {
  readonly #transport: Transport;
  readonly checkpoints: Checkpoints;

  constructor(options: ClientOptions = {}) {
    this.#transport = new Transport(options);
    this.checkpoints = new Checkpoints(this.#transport);
  }

  /** Runs code or a command in a throwaway sandbox, or in the one that `sandbox` names. */
  async execute(run: RunOptions): Promise<Result> {
    return this.#transport.call({ method: "POST", path: ["run"], json: runBody(run), signal: run.signal });
  }

  /** Like `execute`, with events as they happen. */
  stream(run: RunOptions): Stream {
    const path = ["run", "stream"];
    return new Stream(this.#transport, { method: "POST", path, json: runBody(run), signal: run.signal });
  }

  /** Gets a running sandbox that meets or exceeds the options, reusing the one of that name if it can. */
  async create({ name, from, force, replace, signal, ...options }: CreateOptions = {}): Promise<Sandbox> {
    const created = await this.#transport.call<Converged>({
      method: "PUT",
      path: ["sandboxes", name ?? `temp-${randomBytes(6).toString("hex")}`],
      query: { from, force, replace, temporary: name === undefined },
      json: toWire(options),
      signal,
    });
    return new Sandbox(this.#transport, created.name, created, name === undefined);
  }

  /** A handle to one that exists. This sends no request. */
  sandbox(name: string): Sandbox {
    return new Sandbox(this.#transport, name);
  }

  sandboxes({ signal }: Abortable = {}): Promise<SandboxInfo[]> {
    return this.#transport.call({ method: "GET", path: ["sandboxes"], signal });
  }

  capabilities({ signal }: Abortable = {}): Promise<Capability[]> {
    return this.#transport.call({ method: "GET", path: ["capabilities"], signal });
  }

  /** Closes the connections, which cancels calls under way. Sandboxes stay, and stop by themselves. */
  close(): void {
    this.#transport.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }
}
