import { readLocal, saveLocal } from "./local-files.js";
import type { Abortable } from "./options.js";
import type { Entry } from "./results.js";
import type { Call, Content, Transport } from "./transport.js";

export interface WriteOptions extends Abortable {
  /** Permission bits, such as 0o755. */
  mode?: number;
}

/** A sandbox's workspace. Paths are relative to it, and these work on a stopped sandbox too. */
export class Files {
  constructor(
    private readonly transport: Transport,
    private readonly sandbox: string,
  ) {}

  read(path: string, options?: Abortable): Promise<Uint8Array> {
    return this.transport.bytes(this.#at("GET", "files", path, options));
  }

  async readText(path: string, options?: Abortable): Promise<string> {
    return (await this.transport.bytes(this.#at("GET", "files", path, options))).toString();
  }

  readChunks(path: string, options?: Abortable): AsyncIterable<Uint8Array> {
    return this.transport.chunks(this.#at("GET", "files", path, options));
  }

  /** Makes missing folders, and replaces an old file only once the new one is whole. */
  write(path: string, content: Content, options?: WriteOptions): Promise<void> {
    return this.transport.call({ ...this.#at("PUT", "files", path, options), content });
  }

  /** Copies a local file in, in flat memory. */
  upload(source: string, path: string, options?: WriteOptions): Promise<void> {
    return this.write(path, readLocal(source), options);
  }

  /** Copies a file out, in flat memory. */
  download(path: string, destination: string, options?: Abortable): Promise<void> {
    return saveLocal(destination, this.readChunks(path, options));
  }

  symlink(target: string, path: string, options?: Abortable): Promise<void> {
    return this.transport.call({ ...this.#at("PUT", "files", path, options), query: { path, symlink: target } });
  }

  mkdir(path: string, options?: WriteOptions): Promise<void> {
    return this.transport.call(this.#at("PUT", "folders", path, options));
  }

  list(path = ".", options?: Abortable): Promise<Entry[]> {
    return this.transport.call(this.#at("GET", "folders", path, options));
  }

  stat(path: string, options?: Abortable): Promise<Entry> {
    return this.transport.call(this.#at("GET", "stat", path, options));
  }

  /** Removes a file, a symlink or a whole folder. */
  remove(path: string, options?: Abortable): Promise<void> {
    return this.transport.call(this.#at("DELETE", "files", path, options));
  }

  #at(method: Call["method"], route: string, path: string, { mode, signal }: WriteOptions = {}): Call {
    return { method, path: ["sandboxes", this.sandbox, route], query: { path, mode }, signal };
  }
}
