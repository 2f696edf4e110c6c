import { Command } from "./command.js";
import { NapboxError } from "./errors.js";
import { Files } from "./files.js";
import type { Abortable, CommandLine, ExecOptions, UpdateOptions } from "./options.js";
import type { Checkpoint, CommandInfo, Converged, Result, SandboxInfo } from "./results.js";
import { Stream } from "./stream.js";
import type { Call, Transport } from "./transport.js";
import { execBody, toWire } from "./wire.js";

/** Disposing of it stops it and keeps its files. Only one that was made with no name is removed. */
export class Sandbox implements AsyncDisposable {
  readonly files: Files;

  constructor(
    private readonly transport: Transport,
    readonly name: string,
    /** What `create` or `fork` answered. */
    readonly created?: Converged,
    private readonly temporary = false,
  ) {
    this.files = new Files(transport, name);
  }

  /** Runs a command to its end, starting the sandbox again if it has stopped. */
  async exec(command: CommandLine, options: ExecOptions = {}): Promise<Result> {
    return this.transport.call(this.#at("POST", ["exec"], options, execBody(command, options)));
  }

  stream(command: CommandLine, options: ExecOptions = {}): Stream {
    return new Stream(this.transport, this.#at("POST", ["exec", "stream"], options, execBody(command, options)));
  }

  /** Starts a command that nobody has to read. */
  async detach(command: CommandLine, options: ExecOptions = {}): Promise<Command> {
    const call = this.#at("POST", ["commands"], options, execBody(command, options));
    const { id, warnings } = await this.transport.call<{ id: string; warnings?: string[] }>(call);
    return new Command(this.transport, this.name, id, warnings);
  }

  command(id: string): Command {
    return new Command(this.transport, this.name, id);
  }

  /** Those that run, and the latest that ended unattended. */
  commands(options?: Abortable): Promise<CommandInfo[]> {
    return this.transport.call(this.#at("GET", ["commands"], options));
  }

  inspect(options?: Abortable): Promise<SandboxInfo> {
    return this.transport.call(this.#at("GET", [], options));
  }

  /** Sets exactly these options. */
  async update({ force, signal, ...options }: UpdateOptions): Promise<Converged> {
    return this.transport.call({ ...this.#at("PATCH", [], { signal }, toWire(options)), query: { force } });
  }

  checkpoint(tag: string, { signal }: Abortable = {}): Promise<Checkpoint> {
    return this.transport.call({ method: "PUT", path: ["checkpoints", tag], json: { sandbox: this.name }, signal });
  }

  /** Makes an independent copy. */
  async fork(name: string, options?: Abortable): Promise<Sandbox> {
    const created = await this.transport.call<Converged>(this.#at("POST", ["fork"], options, { sandbox: name }));
    return new Sandbox(this.transport, name, created);
  }

  /** Restarts the idle clock. */
  async touch(options?: Abortable): Promise<string[]> {
    const call = this.#at("POST", ["touch"], options);
    return (await this.transport.call<{ warnings: string[] } | undefined>(call))?.warnings ?? [];
  }

  stop(options?: Abortable): Promise<void> {
    return this.transport.call(this.#at("POST", ["stop"], options));
  }

  /** Removes it, with its workspace. */
  remove(options?: Abortable): Promise<void> {
    return this.transport.call(this.#at("DELETE", [], options));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    try {
      await (this.temporary ? this.remove() : this.stop());
    } catch (error) {
      // The block may have removed it.
      if (!(error instanceof NapboxError && error.code === "not_found")) throw error;
    }
  }

  #at(method: Call["method"], route: string[], { signal }: Abortable = {}, json?: object): Call {
    return { method, path: ["sandboxes", this.name, ...route], json, signal };
  }
}
