/** The `napbox serve` that clients with no URL share. It ends with this process. */
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdtempSync, rmSync } from "node:fs";
import type { Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

import { errorFromAnswer, NapboxError } from "./errors.js";

/** A socket's whole path must fit in 108 bytes. */
const LONGEST_TEMP_FOLDER = 70;

export interface Endpoint {
  url: string;
  key: string | undefined;
}

type Settings = Record<string, string | undefined>;

export function binaryPath(settings: Settings): string {
  return settings.NAPBOX_BINARY || fileURLToPath(new URL("../bin/napbox", import.meta.url));
}

export class PrivateServer {
  static readonly #all = new Map<string, PrivateServer>();
  #running: Promise<Endpoint> | undefined;
  #ready: { endpoint: Endpoint; release: () => void } | undefined;

  private constructor(private readonly settings: Settings) {}

  /** One for each set of settings, so that a new client costs no new process. */
  static shared(): PrivateServer {
    const settings = Object.entries(process.env).filter(([name]) => /^(NAPBOX|DOCKER)_/.test(name));
    const id = JSON.stringify(settings.sort());
    const server = this.#all.get(id) ?? new PrivateServer(Object.fromEntries(settings));
    this.#all.set(id, server);
    return server;
  }

  endpoint(): Promise<Endpoint> {
    return (this.#running ??= this.#start().catch((error: unknown) => {
      this.#running = undefined;
      throw error;
    }));
  }

  /** Has the next call start a new server, unless another caller has already seen to that. */
  forget(dead: Endpoint): void {
    if (this.#ready?.endpoint !== dead) return;
    this.#ready.release();
    this.#ready = this.#running = undefined;
  }

  async #start(): Promise<Endpoint> {
    const binary = binaryPath(this.settings);
    const temp = Buffer.byteLength(tmpdir()) <= LONGEST_TEMP_FOLDER ? tmpdir() : "/tmp";
    const [folder, key] = [mkdtempSync(join(temp, "napbox-")), randomBytes(32).toString("hex")];
    const child = spawn(binary, ["serve", "--private", "--socket", join(folder, "socket"), "--json"], {
      env: { ...process.env, ...this.settings, NAPBOX_KEY: key, NAPBOX_HOST: undefined, NAPBOX_KEY_FILE: undefined },
      stdio: ["pipe", "pipe", "inherit"],
      // A signal to the whole group must leave the server for the client's own clean-up.
      detached: true,
    });
    const release = (): void => {
      child.stdin.destroy();
      rmSync(folder, { recursive: true, force: true });
    };
    try {
      const line = await new Promise<string>((resolve, reject) => {
        let text = "";
        child.stdout.setEncoding("utf8").on("data", (more: string) => (text += more).includes("\n") && resolve(text));
        child.on("close", () => resolve(text));
        child.on("error", ({ message }) =>
          reject(new NapboxError("connection_failed", `cannot start napbox: ${message}`, "check NAPBOX_BINARY")),
        );
      });
      if (!line.startsWith('{"address"')) throw errorFromAnswer("napbox serve did not start", line);
      const endpoint = { url: (JSON.parse(line) as { address: string }).address, key };
      this.#ready = { endpoint, release };
      child.on("exit", () => this.forget(endpoint));
      for (const handle of [child, child.stdin as Socket, child.stdout as Socket]) handle.unref();
      return endpoint;
    } catch (error) {
      release();
      throw error;
    }
  }
}
