/** Sends requests over kept-alive connections. */
import http from "node:http";
import https from "node:https";
import { pipeline } from "node:stream/promises";

import { type Copy, runCopy } from "./copy.js";
import { readPastFailedWrites } from "./early-answer.js";
import { errorFromAnswer, NapboxError, warn } from "./errors.js";
import type { Abortable, ClientOptions } from "./options.js";
import { type Endpoint, PrivateServer } from "./private-server.js";
import { fromWire } from "./wire.js";

export type Content = string | Uint8Array | AsyncIterable<Uint8Array>;

export interface Call extends Abortable {
  method: "GET" | "POST" | "PUT" | "PATCH" | "DELETE";
  path: string[];
  query?: Record<string, string | number | boolean | undefined>;
  json?: object;
  content?: Content;
}

/** Nothing is sent twice, so an idle connection is left before a proxy is likely to drop it. */
const POOLING = { keepAlive: true, noDelay: true, timeout: 30_000 };

export class Transport {
  readonly #server: Endpoint | PrivateServer;
  readonly #agent: http.Agent;

  constructor({ url = process.env.NAPBOX_HOST, key = process.env.NAPBOX_KEY }: ClientOptions) {
    if (url && !(/^(https?|unix):\/\/./.test(url) && URL.canParse(url))) {
      throw new NapboxError("invalid_input", `${url} is not a server's URL`, "start it with http://, https:// or unix://");
    }
    this.#server = url ? { url, key: key?.trim() } : PrivateServer.shared();
    this.#agent = url?.startsWith("https:") ? new https.Agent(POOLING) : new http.Agent(POOLING);
  }

  async call<T = void>(call: Call): Promise<T> {
    const answer = await this.bytes(call);
    return (answer.length ? fromWire(JSON.parse(answer.toString())) : undefined) as T;
  }

  bytes(call: Call): Promise<Buffer> {
    return collect(this.chunks(call));
  }

  /** Ending the iteration early disconnects, which cancels what the server was doing. */
  async *chunks(call: Call): AsyncGenerator<Buffer, void> {
    call.signal?.throwIfAborted();
    try {
      const response = await this.#send(call);
      showWarnings(response);
      const status = response.statusCode ?? 0;
      if (status >= 300) throw errorFromAnswer(`HTTP ${status}`, (await collect(response)).toString());
      yield* response;
    } catch (cause) {
      call.signal?.throwIfAborted();
      if (cause instanceof SourceFailure) throw cause.cause;
      if (cause instanceof NapboxError) throw cause;
      const { message, code } = cause as NodeJS.ErrnoException;
      throw new NapboxError("connection_failed", `the connection to the server failed: ${message || code}`, undefined, { cause });
    }
  }

  async copy(copy: Copy): Promise<void> {
    const server = this.#server;
    await runCopy(server instanceof PrivateServer ? await server.endpoint() : server, copy);
  }

  close(): void {
    this.#agent.destroy();
  }

  async #send(call: Call): Promise<http.IncomingMessage> {
    const server = this.#server;
    if (!(server instanceof PrivateServer)) return send(server, this.#agent, call);
    const endpoint = await server.endpoint();
    try {
      return await send(endpoint, this.#agent, call);
    } catch (error) {
      const { syscall, code } = error as NodeJS.ErrnoException;
      if (syscall !== "connect" || (code !== "ECONNREFUSED" && code !== "ENOENT")) throw error;
      // Nothing was sent, so nothing can run twice.
      server.forget(endpoint);
      return send(await server.endpoint(), this.#agent, call);
    }
  }
}

/** Marks a failure of the caller's own data, so that it is not blamed on the connection. */
class SourceFailure extends Error {}

function showWarnings({ headers }: http.IncomingMessage): void {
  const joined = headers["napbox-warning"]?.toString();
  for (const warning of joined?.split(",") ?? []) warn(decodeURIComponent(warning.trim()));
}

async function collect(chunks: AsyncIterable<Buffer>): Promise<Buffer> {
  const all = [];
  for await (const chunk of chunks) all.push(chunk);
  return Buffer.concat(all);
}

function locate(url: string, { path, query = {} }: Call): http.RequestOptions {
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  const search = given.map(([name, value]) => `${name}=${encodeURIComponent(String(value))}`).join("&");
  const target = `/v1/${path.map(encodeURIComponent).join("/")}${search && "?"}${search}`;
  if (url.startsWith("unix://")) return { socketPath: url.slice("unix://".length), path: target };
  const { protocol, hostname, port, pathname } = new URL(url);
  return { protocol, hostname: hostname.replace(/^\[|\]$/g, ""), port, path: pathname.replace(/\/+$/, "") + target };
}

function send({ url, key }: Endpoint, agent: http.Agent, call: Call): Promise<http.IncomingMessage> {
  const { method, signal, json } = call;
  const content = json ? JSON.stringify(json) : (call.content ?? "");
  const isWhole = typeof content === "string" || content instanceof Uint8Array;
  const headers = {
    "content-type": json ? "application/json" : "application/octet-stream",
    ...(key && { authorization: `Bearer ${key}` }),
    // A source can be read only once, so it waits until the server is known to want it.
    ...(!isWhole && { expect: "100-continue" }),
  };
  return new Promise((resolve, reject) => {
    const request = http.request({ ...locate(url, call), method, headers, agent, signal }, resolve);
    request.on("error", reject).on("socket", readPastFailedWrites);
    if (isWhole) return void request.end(content);
    const watched = async function* (): AsyncGenerator<Uint8Array> {
      try {
        yield* content;
      } catch (cause) {
        reject(new SourceFailure("the source failed", { cause }));
        throw cause;
      }
    };
    request.once("continue", () => pipeline(watched, request).catch(reject));
    // After an early refusal the rest of the body will never be read.
    request.once("response", (response) => response.once("end", () => request.writableEnded || request.destroy()));
  });
}
