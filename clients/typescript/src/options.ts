import type { Language, SandboxOptions } from "./schema.js";
import type { Size, Timeout } from "./units.js";

export type { Isolation, Language, Network, Runtime, SandboxOptions, User } from "./schema.js";

/** A line for `sh -c`, or a program and its arguments. */
export type CommandLine = string | readonly string[];

export interface ClientOptions {
  /** `http://`, `https://` or `unix://`. By default NAPBOX_HOST, and without that a private server. */
  url?: string;
  /** By default NAPBOX_KEY. */
  key?: string;
}

export interface Abortable {
  /** Aborting rejects with the signal's reason, and kills the command unless it is detached. */
  signal?: AbortSignal;
}

export interface UpdateOptions extends SandboxOptions, Abortable {
  /** Stop what runs, if a new container is needed. */
  force?: boolean;
}

export interface CreateOptions extends UpdateOptions {
  /** With none, the sandbox is temporary: disposing of it removes it. */
  name?: string;
  /** The tag of a checkpoint to start from. */
  from?: string;
  /** Delete any sandbox of that name first, workspace and all. */
  replace?: boolean;
}

export interface ExecOptions extends Abortable {
  env?: Record<string, string>;
  /** Variables whose values show as `***` and are stored nowhere. */
  secrets?: Record<string, string>;
  cwd?: string;
  timeout?: Timeout;
  stdin?: string | Uint8Array;
  /** For a stream: keep standard input open for `write`. */
  openStdin?: boolean;
  terminal?: readonly [rows: number, columns: number];
  /** How much of each stream to collect: 1 MiB by default, 16 MiB at most. */
  maxOutput?: Size;
}

interface RunManner extends SandboxOptions, ExecOptions {
  language?: Language;
  filename?: string;
  args?: readonly string[];
  /** Run in this named sandbox, creating it if need be. */
  sandbox?: string;
  /** Run in the session of the runtime. */
  persistent?: boolean;
  /** Take a new container, never a warm one. */
  fresh?: boolean;
  /** Written to the workspace first. */
  files?: Record<string, string | Uint8Array>;
  /** Files or folders to read afterwards. */
  outputs?: readonly string[];
}

/** One run, of code or else of a command. Its `env` is for that run alone. */
export type RunOptions = RunManner & ({ code: string; command?: never } | { command: CommandLine; code?: never });
