import { realpath, stat } from "node:fs/promises";
import { resolve } from "node:path";

import { NapboxError } from "./errors.js";
import { copiedMode, readLocal, saveLocal } from "./local-files.js";
import type { Abortable } from "./options.js";
import type { Entry } from "./results.js";
import type { Call, Content, Transport } from "./transport.js";

export interface WriteOptions extends Abortable {
  /** Permission bits, such as 0o755. */
  mode?: number;
}

export interface ListOptions extends Abortable {
  /** List what the folders hold too. */
  recursive?: boolean;
  /** List what matches, such as `*.py`; `**` stands for any folders. */
  glob?: string;
}

/** A sandbox's files. A path is absolute, or below `~`, or relative to the workspace. */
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

  /** Copies a local file or folder in, as `path`, in flat memory. */
  async upload(source: string, path: string, options: WriteOptions = {}): Promise<void> {
    const local = await stat(source);
    if (!local.isDirectory()) {
      const mode = options.mode ?? (local.isFile() ? copiedMode(local.mode) : undefined);
      return this.write(path, readLocal(source), { ...options, mode });
    }
    if (options.mode !== undefined) {
      throw new NapboxError("invalid_input", "a folder's files keep their own modes", "leave out mode");
    }
    const contents = `${await realpath(source)}/.`;
    await this.transport.copy({ source: contents, destination: `${this.sandbox}:${path}`, signal: options.signal });
  }

  /** Copies a file or folder out, as `destination`, in flat memory. */
  async download(path: string, destination: string, options: Abortable = {}): Promise<void> {
    const { kind, mode } = await this.stat(path, options);
    if (kind !== "folder") return saveLocal(destination, this.readChunks(path, options), mode);
    const contents = `${this.sandbox}:${path || "."}/.`;
    await this.transport.copy({ source: contents, destination: resolve(destination), signal: options.signal });
  }

  symlink(target: string, path: string, options?: Abortable): Promise<void> {
    return this.transport.call({ ...this.#at("PUT", "files", path, options), query: { path, symlink: target } });
  }

  mkdir(path: string, options?: WriteOptions): Promise<void> {
    return this.transport.call(this.#at("PUT", "folders", path, options));
  }

  list(path = ".", { recursive, glob, signal }: ListOptions = {}): Promise<Entry[]> {
    return this.transport.call({ ...this.#at("GET", "folders", path, { signal }), query: { path, recursive, glob } });
  }

  async exists(path: string, options?: Abortable): Promise<boolean> {
    try {
      await this.stat(path, options);
      return true;
    } catch (error) {
      if (!(error instanceof NapboxError) || error.code !== "not_found") throw error;
      // Only the file's absence is an answer, not the sandbox's.
      await this.stat(".", options);
      return false;
    }
  }

  /** Moves a file or folder, in place of any file or empty folder. */
  rename(path: string, to: string, options?: Abortable): Promise<void> {
    return this.transport.call({ ...this.#at("POST", "rename", path, options), query: { path, to } });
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
